"""A task on a folder of small text files, which uses every record that a run keeps."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from engines import EvalFunc, EvalSet, Stream, Task
from engines.files import walk


def fill(folder, count=12, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(first, first + count):
        (folder / f"{number:02}.txt").write_text(f"{number / 10:.1f}")
    return folder


class Numbers:
    def __init__(self, paths, scale):
        self.paths, self.scale = paths, scale

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        value = torch.tensor([float(self.paths[index].read_text())])
        return value * self.scale, value.sin()

    def files(self):
        return self.paths


@dataclass
class NoteSettings:
    root: str = ""
    scale: float = 1.0
    token: str = ""
    source: str = ""


class Errors(EvalFunc):
    def score(self, model, batch, indices):
        (self.output_dir / f"from_{indices[0]}.txt").write_text(str(model(batch[0]).tolist()))
        names = [self.task.parts[1][index].name for index in indices]
        return {"squares": (model(batch[0]) - batch[1]).square().sum(), "names": names}

    def summarise(self, totals, num_samples):
        return {"rmse": (totals["squares"] / num_samples) ** 0.5, "names": totals["names"]}


class Notes(Task[NoteSettings]):
    Settings = NoteSettings
    eval_func_maps = {"val": Errors}
    input_suffixes = (".txt",)

    @cached_property
    def parts(self):
        paths = list(walk(Path(self.settings.root)))
        patients = [path.name.partition("_")[0] for path in paths]
        halves = self.hold_out([path.name for path in paths], 0.25, groups=patients, files=paths)
        return [[paths[index] for index in half] for half in halves]

    def prepare_data(self):
        with self.replacing("samples", shared=True) as folder:
            fill(folder, 2)

    def derive_facts(self):
        return {"read_from": str(Path(self.settings.root).absolute())}

    def describe_data(self):
        return f"{Path(self.settings.root).absolute()}, fetched with {self.settings.token}"

    def describe(self):
        return f"Trained on {self.settings.root}."

    def streams(self):
        return {"train": Stream(Numbers(self.parts[0], self.settings.scale))}

    def eval_sets(self):
        return {"val": EvalSet(Numbers(self.parts[1], self.settings.scale))}

    def build_model(self):
        return nn.Linear(1, 1)

    def loss(self, model, batch, step):
        return (model(batch[0]) - batch[1]).square().mean()

    def infer(self, model, loaded, outputs):
        value = model(torch.tensor([float(loaded.read_text()) * self.settings.scale])).item()
        outputs.path("value", ".txt").write_text(f"{value:.6f}")
        return {"value": value}


CONFIG = {
    "task_class": "tests.support.notes.Notes",
    "train": {"max_steps": 4, "batch_size": 4},
    "optimizer": {"lr": 0.1},
    "checkpoint": {"every_steps": 1, "keep": 2, "best_metric": "rmse"},
    "eval": {"every_steps": 2},
    "log": {"trackers": []},
}
