"""A tiny task with everything that makes resuming hard, and faults that the environment switches on.

TOY_FAULT is "<kind>:<number>[:<rank>]": a step (from 1), or for the `*_sample` kinds a comma-separated list of indices.
"""

import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from engines import EvalFunc, EvalSet, Mix, Objective, Stream, Summed, Task

CONFIG = Path(__file__).with_name("toy.yaml")
IGNORED = -100


def fault(kind, number):
    wanted, _, rest = os.environ.get("TOY_FAULT", "").partition(":")
    numbers, _, rank = rest.partition(":")
    return wanted == kind and str(number) in numbers.split(",") and rank in ("", os.environ.get("RANK", "0"))


def note(variable, text):
    if variable in os.environ:
        with Path(os.environ[variable]).open("a") as file:
            file.write(f"{text}\n")


class Points:
    """Ragged samples: 2 to 6 points each, some unlabelled. Augmentation draws from all three global generators."""

    def __init__(self, size, augment, offset=0):
        self.size, self.augment, self.offset = size, augment, offset

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.augment:
            note("TOY_READS", index)
            if fault("bad_sample", index):
                raise OSError("the disk says no")
        rng = np.random.default_rng(index + self.offset)
        points = torch.from_numpy(rng.normal(size=(2 + index % 5, 4))).float()
        labels = points[:, :3].argmax(dim=1).masked_fill(points[:, 3] > 0.5, IGNORED)
        if self.augment:
            points = points + 0.05 * (torch.randn_like(points) + np.random.normal() + random.gauss())
            if fault("nan_sample", index):
                points[0, 0], labels[0] = -1e6, 0  # see the square root in `Network`
        return {"points": points, "labels": labels, "index": torch.tensor([index])}

    def fingerprint(self):
        return str(self.offset)

    def sample_name(self, index):
        return f"cloud_{index}"


def collate(samples):
    return {key: torch.cat([sample[key] for sample in samples]) for key in samples[0]}


class Network(nn.Module):
    def __init__(self, settings):
        super().__init__()
        norm = nn.BatchNorm1d(settings.width) if settings.batch_norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(4, settings.width), norm, nn.ReLU(), nn.Dropout(settings.dropout))
        self.head = nn.Linear(settings.width, 3)
        self.side = nn.Linear(settings.width, 4)  # unused by the main objective

    def forward(self, points):
        return self.head(self.body(points + 0 * (points + 1e3).sqrt()))


@dataclass
class ToySettings:
    root: str | None = None
    size: int = 23
    eval_size: int = 101
    width: int = 16
    dropout: float = 0.2
    augment: bool = True
    batch_norm: bool = False
    mixed: bool = False
    streamed: bool = False
    three_objectives: bool = False


class Score(EvalFunc):
    def score(self, model, batch, indices):
        if fault("kill_in_eval", self.task.steps_seen) and indices[0] > 0:
            time.sleep(0.3)  # for the checkpoint to land
            os.killpg(0, signal.SIGKILL)
        if fault("term_in_eval", self.task.steps_seen):
            os.killpg(0, signal.SIGTERM)
        logits, labels = model(batch["points"]).float(), batch["labels"]
        (self.output_dir / f"batch_{indices[0]}.txt").touch()
        return {
            "loss": F.cross_entropy(logits, labels, reduction="sum"),
            "hits": (logits.argmax(dim=1) == labels).sum(),
            "points": (labels != IGNORED).sum(),
            "seen": batch["index"].tolist(),
        }

    def summarise(self, totals, num_samples):
        points = totals["points"]
        return {"accuracy": totals["hits"] / points, "loss": totals["loss"] / points, "seen": totals["seen"]}


class ToyTask(Task):
    Settings = ToySettings
    eval_func_maps = {"points": Score}
    input_suffixes = (".txt",)
    steps_seen = 0

    def build_model(self):
        self.model = Network(self.settings)
        return self.model

    def streams(self):
        s = self.settings
        data = Points(s.size, s.augment)
        if s.streamed:
            from datasets import Dataset

            rows = Dataset.from_dict({"index": list(range(s.size))}).to_iterable_dataset(num_shards=3)
            return {"main": Stream(rows, collate, transform=lambda row: data[row["index"]])}
        if s.mixed:
            data = Mix({"big": (data, 3), "small": (Points(3, s.augment, offset=500), 1)})
        streams = {"main": Stream(data, collate)}
        if s.three_objectives:
            streams["extra"] = Stream(Points(5, s.augment, offset=900), collate, batch_share=0.5)
        return streams

    def eval_sets(self):
        sizes = {"val": self.settings.eval_size, "single": 1}
        return {name: EvalSet(Points(size, False, offset=10**9), collate, "points") for name, size in sizes.items()}

    def objectives(self):
        if not self.settings.three_objectives:
            return super().objectives()
        return [
            Objective("labels", self.loss, self.counts),
            Objective("echo", self.echo_loss, every=2, clip_norm=0.05),
            Objective("rebuild", self.rebuild_loss, stream="extra", clip_norm=0.2),
        ]

    def counts(self, batch):
        return {"labelled": (batch["labels"] != IGNORED).sum()}

    def loss(self, model, batch, step):
        number = self.steps_seen = step.number + 1
        if fault("crash", number):
            raise ZeroDivisionError("a bug in the task")
        for name in ("SIGTERM", "SIGINT"):
            if fault(name, number):
                os.killpg(0, getattr(signal, name))
        time.sleep(float(os.environ.get("TOY_SLEEP", 0)))
        step.shared["noisy"] = batch["points"] + 0.1 * torch.randn_like(batch["points"])
        logits = model(batch["points"]).float()
        if fault("nan_gradient", number):
            logits = logits + 0 * (logits * 0).abs().sqrt()
        total = F.cross_entropy(logits, batch["labels"], reduction="sum")
        if fault("nan_loss", number):
            total = total * torch.nan
        if fault("inf_loss", number):
            total = total + torch.inf  # its gradients are finite
        return {"labels": Summed(total, per="labelled")}

    def echo_loss(self, model, batch, step):
        return (model(step.shared["noisy"]) - model(batch["points"])).square().mean()

    def rebuild_loss(self, model, batch, step):
        return F.mse_loss(model.side(model.body(batch["points"])), batch["points"])

    def state_dict(self):
        return {"steps_seen": self.steps_seen}

    def load_state_dict(self, state):
        self.steps_seen = state["steps_seen"]

    def read_input(self, item):
        note("TOY_READS", item.name)
        return torch.tensor([[float(word) for word in item.path.read_text().split()]])

    def infer(self, model, loaded, outputs):
        if fault("kill_in_infer", int(loaded[0, 0])):
            os.killpg(0, signal.SIGKILL)
        if fault("term_in_infer", int(loaded[0, 0])):
            os.killpg(0, signal.SIGTERM)
        path = outputs.path("logits", ".txt")
        path.touch()
        logits = model(loaded)[0]
        path.write_text(" ".join(map(str, logits.tolist())))
        return {"label": logits.argmax()}


def train(run_dir, *overrides):
    """The command line's arguments."""
    return "--mode", "train", "--config", CONFIG, "--run_dir", run_dir, *overrides


def use(mode, run_dir, *arguments):
    return "--mode", mode, "--config", CONFIG, "--run_dir", run_dir, *arguments
