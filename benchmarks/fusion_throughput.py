"""Training from batch files through the Engine, against a bare loop over the same tensors in memory.

Files have 8,192 points, 8 views and 11 classes. One bare step follows each Engine step in the same process, so both
meet the same machine. Times are CPU time with no loader worker: reading and checking each file counts in full.
"""

import argparse
import copy
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from engines import Engine, load_config
from funcs.fusion.task import FusionTask

POINTS, VIEWS, CLASSES, FILES = 8192, 8, 11, 8
WARM_UP_STEPS = 3


def write_files(root):
    for split, count in (("train", FILES), ("val", 1)):
        (root / split).mkdir()
        for index in range(count):
            mask = torch.arange(VIEWS) < torch.randint(1, VIEWS + 1, (POINTS, 1))
            contents = {
                "visibility": torch.randn(POINTS, VIEWS, 6) * mask[..., None],
                "logits": (torch.randn(POINTS, VIEWS, CLASSES).softmax(2) * mask[..., None]).half(),
                "mask": mask,
                "target": torch.randint(CLASSES, (POINTS,)),
                "coords_int": torch.zeros(POINTS, 3, dtype=torch.int32),
                "coords_scale": torch.tensor(0.001, dtype=torch.float64),
                "coords_offset": torch.zeros(3, dtype=torch.float64),
            }
            torch.save(contents, root / split / f"{index}.pt")


class Interleaved(FusionTask):
    def init_weights(self, model):
        self.bare_model = copy.deepcopy(model)
        self.bare_optimizer = torch.optim.AdamW(self.bare_model.parameters(), self.config.optimizer.lr)
        self.in_memory = list(self.streams()["files"].dataset)
        self.bare_spans = []

    def loss(self, model, batch, step):
        start, views = time.process_time(), self.in_memory[step.number % FILES]
        self.bare_optimizer.zero_grad()
        (super().loss(self.bare_model, views, step)["blend"].total / POINTS).backward()
        self.bare_optimizer.step()
        self.bare_spans.append((start, time.process_time()))
        return super().loss(model, batch, step)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    logging.getLogger("stepkeel").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        for model in ("transformer", "mlp"):
            steps, task = args.steps + WARM_UP_STEPS + 1, Interleaved()
            overrides = [f"task.root={folder}", f"task.model={model}", "eval.every_epochs=null"]
            overrides += ["checkpoint.every_epochs=null", f"train.max_steps={steps}"]
            Engine(load_config("fusion/scenes", overrides, task), task=task, run_dir=Path(folder, model)).train()
            starts, ends = np.transpose(task.bare_spans[WARM_UP_STEPS:])
            bare, engine = (ends - starts)[:-1].mean(), (starts[1:] - ends[:-1]).mean()
            speeds = f"{POINTS / engine:,.0f} points/s from files, {POINTS / bare:,.0f} in memory"
            print(f"{model}: {speeds}: {bare / engine:.1%}")


if __name__ == "__main__":
    main()
