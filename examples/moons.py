"""A complete task: tell two interleaved half circles apart."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from engines import EvalSet, Stream, Task


def moons(count, seed):
    rng = torch.Generator().manual_seed(seed)
    angle, label = torch.rand(count, generator=rng) * torch.pi, torch.arange(count) % 2
    points = torch.stack([angle.cos() - 0.5, angle.sin() - 0.25], dim=1) * (1 - 2 * label[:, None])
    return TensorDataset(points + 0.1 * torch.randn(count, 2, generator=rng), label)


@dataclass
class MoonSettings:
    width: int = 32


class Moons(Task[MoonSettings]):
    Settings = MoonSettings

    def build_model(self):
        return nn.Sequential(nn.Linear(2, self.settings.width), nn.ReLU(), nn.Linear(self.settings.width, 2))

    def streams(self):
        return {"train": Stream(moons(1000, seed=0))}

    def loss(self, model, batch, step):
        points, labels = batch
        return F.cross_entropy(model(points), labels)

    def eval_sets(self):
        return {"val": EvalSet(moons(201, seed=1))}


@Moons.eval_func("val")
def hits(model, batch):
    points, labels = batch
    return {"accuracy": (model(points).argmax(dim=1) == labels).sum()}
