"""The doctor's task: tell rows from columns, with shuffling, augmentation and dropout to make resuming hard."""

import os
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from engines.engine import Engine
from engines.objective import Losses, Step
from engines.runtime.sharding import whole
from engines.runtime.storage import read_json_lines
from engines.saving.checkpoints import CHECKPOINTS, by_step
from engines.saving.run_folder import METRICS_LOG
from engines.streams import Stream
from engines.task import Task

_SIDE = 8
_CONFIG = {
    "train": {"max_steps": 16, "batch_size": 32, "micro_batch_size": 4},
    # A larger eps keeps Adam from blowing rounding errors in tiny gradients up to whole steps.
    "optimizer": {"lr": 0.002, "eps": 1e-3},
    "checkpoint": {"every_steps": 6, "every_epochs": None},
    "log": {"every_steps": 4, "trackers": []},
}


class _Stripes:
    def __len__(self) -> int:
        return 150

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        rows = (torch.arange(_SIDE) + index % 3).sin().expand(_SIDE, -1)
        return (rows.T if index % 2 else rows)[None] + 0.5 * torch.randn(1, _SIDE, _SIDE), index % 2


class Probe(Task):
    dies_at: int | None = None
    first_step: int | None = None

    def build_model(self) -> nn.Module:
        convolution, features = nn.Conv2d(1, 8, 3, padding=1), 8 * _SIDE**2
        head = nn.Sequential(nn.Linear(features, 16), nn.LayerNorm(16), nn.Dropout(0.2), nn.Linear(16, 2))
        return nn.Sequential(convolution, nn.GELU(), nn.Flatten(), head)

    def streams(self) -> Mapping[str, Stream]:
        return {"train": Stream(_Stripes())}

    def loss(self, model: nn.Module, batch: Any, step: Step) -> Losses:
        if self.first_step is None:
            self.first_step = step.number
        if step.number == self.dies_at:
            while not by_step(self.run_dir / CHECKPOINTS):  # it is written in the background
                time.sleep(0.05)
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has only the latter, as abrupt
        images, labels = batch
        return functional.cross_entropy(model(images), labels)

    def measure(self, run_dir: Path, overrides: Sequence[str], alone: bool) -> dict[str, Any]:
        """Train, and return what this rank ended with."""
        engine = Engine(_CONFIG, task=self, overrides=overrides, run_dir=run_dir, single_process=alone)
        engine.train()
        weights = torch.cat([whole(each.detach()).flatten().cpu() for each in engine.model.parameters()])
        losses = [line["loss"] for line in read_json_lines(run_dir / METRICS_LOG) if "loss" in line]
        return {
            "device": self.device.type,
            "first_step": self.first_step,
            "losses": losses,
            "weights": weights.tolist(),
        }
