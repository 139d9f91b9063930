"""How long saving 100M parameters with Adam holds up training, beside `Accelerator.save_state`.

python -m benchmarks.save_stall

A stall is all the time lost to a save: its window of steps, background writing included, less as many ordinary steps.
The ordinary steps are those on both sides of the window, since the machine's speed drifts by more than a stall.
Training has one thread, which leaves a core for the writer, as a GPU would.
"""

import logging
import shutil
import statistics
import tempfile
import time

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn

from engines import Engine, Stream, Task

SAVES = 9
WINDOW, ORDINARY = 8, 6  # steps from one save to the next; a window outlasts the background write
PERIOD = WINDOW + ORDINARY


class Large(Task):
    def build_model(self):
        self.times = []
        return nn.Sequential(*(nn.Linear(2000, 2000) for _ in range(25)))

    def streams(self):
        return {"train": Stream(torch.randn(1000, 2000))}

    def loss(self, model, batch, step):
        self.times.append(time.perf_counter())
        return model(batch).square().mean()


def main():
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    task = Large()
    config = {
        "train": {"max_steps": PERIOD * (SAVES + 1), "batch_size": 8},
        "optimizer": {"name": "adam", "lr": 1e-6},
        "checkpoint": {"every_steps": PERIOD, "keep": 2},
    }
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(config, task=task, run_dir=folder)
        engine.train()
    seconds, ours = np.diff(task.times), []
    for saving in range(PERIOD - 1, PERIOD * SAVES, PERIOD):  # the step that ends in a save
        ordinary = np.r_[seconds[saving - ORDINARY : saving], seconds[saving + WINDOW : saving + PERIOD]]
        ours.append(seconds[saving : saving + WINDOW].sum() - WINDOW * ordinary.mean())

    accelerator = Accelerator()
    model, optimizer = accelerator.prepare(engine.model, torch.optim.Adam(engine.model.parameters()))
    model(torch.randn(8, 2000)).sum().backward()
    optimizer.step()
    theirs = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(SAVES):
            started = time.perf_counter()
            accelerator.save_state(f"{folder}/state")
            theirs.append(time.perf_counter() - started)
            shutil.rmtree(f"{folder}/state")
    for name, stalls in {"Stepkeel": ours, "save_state": theirs}.items():
        print(f"{name:<11}median stall {statistics.median(stalls):.2f} s  ({', '.join(f'{s:.2f}' for s in stalls)})")
    ratio, step = statistics.median(ours) / statistics.median(theirs), np.median(seconds)
    saving_step = np.median(seconds[PERIOD - 1 :: PERIOD])
    print(f"ratio {ratio:.2f}; a step takes {step:.2f} s, and one that saves {saving_step:.2f} s")


if __name__ == "__main__":
    main()
