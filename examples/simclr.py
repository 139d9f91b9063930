"""SimCLR (Chen et al., 2020) on waves, with negatives from the whole global batch on any number of processes."""

import torch
import torch.nn.functional as F
from torch import nn

from engines import EvalFunc, EvalSet, Objective, Stream, Task

TIMES = torch.linspace(0, 1, 64)


def view(frequency):
    """The augmentations change the phase and add noise, so what two views share is the frequency."""
    return torch.sin(2 * torch.pi * (frequency * TIMES + torch.rand(()))) + 0.3 * torch.randn(64)


class Retrieval(EvalFunc):
    def score(self, model, batch, indices):
        first, second = (model(torch.stack([view(each.cpu()) for each in batch]).to(batch.device)) for _ in range(2))
        return {"first": first.tolist(), "second": second.tolist()}

    def summarise(self, totals, num_samples):
        first, second = (F.normalize(torch.tensor(totals[name])) for name in ("first", "second"))
        return {"accuracy": ((first @ second.T).argmax(1) == torch.arange(num_samples)).float().mean()}


class SimClr(Task):
    eval_func_maps = {"val": Retrieval}

    def build_model(self):
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 16))

    def streams(self):
        return {"train": Stream(1 + 19 * torch.rand(1000), transform=lambda f: (view(f), view(f)), drop_last=True)}

    def eval_sets(self):
        return {"val": EvalSet(torch.arange(1.0, 21))}

    def objectives(self):
        return [Objective("contrast", self.loss, encode=self.encode)]

    def encode(self, model, batch, step):
        return [F.normalize(model(views)) for views in batch]

    def loss(self, model, features, step):
        both = torch.cat(features)
        similarity = (both @ both.T / 0.2).fill_diagonal_(-torch.inf)
        return F.cross_entropy(similarity, torch.arange(len(both), device=both.device).roll(len(both) // 2))
