"""How long saving 100M parameters with Adam holds up training, beside `Accelerator.save_state`.

python -m benchmarks.save_stall

A stall is all the time lost to a save: its window of steps, background writing included, less as many ordinary steps.
Training has one thread, which leaves a core for the writer, as a GPU would.
"""

import itertools
import logging
import statistics
import tempfile
import time

import torch
from accelerate import Accelerator
from torch import nn

from engines import Engine, Stream, Task

WINDOW, SAVES = 14, 3  # a window outlasts the background write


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
        "train": {"max_steps": WINDOW * (SAVES + 1) + 1, "batch_size": 8},
        "optimizer": {"name": "adam", "lr": 1e-6},
        "checkpoint": {"every_steps": WINDOW, "keep": 2},
    }
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(config, task=task, run_dir=folder)
        engine.train()
    step = statistics.median(b - a for a, b in zip(task.times[2 : WINDOW - 1], task.times[3:WINDOW], strict=True))
    starts = task.times[WINDOW - 1 :: WINDOW]  # of the step that ends in a save
    ours = [after - before - WINDOW * step for before, after in itertools.pairwise(starts)]

    accelerator = Accelerator()
    model, optimizer = accelerator.prepare(engine.model, torch.optim.Adam(engine.model.parameters()))
    model(torch.randn(8, 2000)).sum().backward()
    optimizer.step()
    theirs = []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(SAVES):
            started = time.perf_counter()
            accelerator.save_state(f"{folder}/{number}")
            theirs.append(time.perf_counter() - started)
    for name, stalls in {"Stepkeel": ours, "save_state": theirs}.items():
        print(f"{name:<11}median stall {statistics.median(stalls):.2f} s  ({', '.join(f'{s:.2f}' for s in stalls)})")
    print(f"ratio {statistics.median(ours) / statistics.median(theirs):.2f}; a step takes {step:.2f} s")


if __name__ == "__main__":
    main()
