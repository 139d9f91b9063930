"""Tasks and probes with one fault each, which a CPU lets pass."""

import os
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from engines import EvalSet, Stream, Task
from engines.commands.doctor.probe import Probe
from tests.devices.check import check

# What is done to features (N, 2, 4, 4) in training.
IN_TRAINING = {
    "nothing": lambda x: x,
    "host tensor": lambda x: x * torch.ones(4),
    "numpy": lambda x: x * float(x.detach().numpy().max()),
    "host generator": lambda x: x + torch.rand(x.shape, device=x.device, generator=torch.Generator()),
    "grid_sample": lambda x: F.grid_sample(x, x.new_zeros(len(x), 4, 4, 2), align_corners=False),
    "bicubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "float64": lambda x: x.double().float(),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x[:, None], 2),
    "half into float": lambda x: torch.zeros(len(x), 2, 4, 4, device=x.device).index_add(
        0, torch.arange(len(x), device=x.device), x
    ),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)),
    "item": lambda x: x / max(x.abs().max().item(), 1),
    "mask": lambda x: x[x > 0],
    "small tensor": lambda x: x * torch.tensor([1.0, 2, 3, 4], device=x.device),
}


@dataclass
class PlantedSettings:
    fault: str = "nothing"


class Planted(Task):
    Settings = PlantedSettings

    def build_model(self):
        return nn.Conv2d(1, 2, 1)

    def streams(self):
        return {"train": Stream(TensorDataset(torch.randn(4, 1, 4, 4)))}

    def eval_sets(self):
        return {"val": EvalSet(TensorDataset(torch.randn(2, 1, 4, 4)))}

    def loss(self, model, batch, step):
        return IN_TRAINING.get(self.settings.fault, torch.clone)(model(batch[0])).float().square().mean()


@Planted.eval_func("val")
def size(model, batch):
    return {"size": model(batch[0]).abs().sum()}


def check_planted(cases, folder):
    return {
        (fault, mode): check(
            {"task": {"fault": fault}, "train": {"batch_size": 2}}, mode, folder / str(n), task=Planted()
        )
        for n, (fault, mode) in enumerate(cases)
    }


class Unseeded(Probe):
    """Each process has its own noise, as with a kernel that is not deterministic."""

    def loss(self, model, batch, step):
        noise = torch.randn(batch[0].shape, generator=torch.Generator().manual_seed(os.getpid()))
        return super().loss(model, (batch[0] + noise, batch[1]), step)


class Fragile(Probe):
    def loss(self, model, batch, step):
        loss = super().loss(model, batch, step)
        if self.config.precision == "bf16":
            os.write(2, b"the driver gives up\n")
            os._exit(70)
        if self.config.precision == "fp16":
            raise RuntimeError("no kernel for Half")
        return loss
