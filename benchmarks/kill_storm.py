"""SIGKILL a run 100 times at random moments, and compare its final weights with an undisturbed run's.

python -m benchmarks.kill_storm [KILLS]

Half of the kills go to a run on one rank and half to a run on two, both with a loader worker, augmentation, dropout,
batch norm, three objectives and a weight average. The main rank notes when it enters and leaves a step or a save, so
each kill is counted by where it really landed.
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from engines.saving.saver import Saver
from engines.train.step import Updater
from tests.support import toy
from tests.support.processes import Job, assert_same_weights, run, saved_steps

SETTINGS = (
    "task.three_objectives=true", "task.batch_norm=true", "task.width=4000", "task.size=40", "train.ema_decay=0.9",
    "train.micro_batch_size=4", "train.num_workers=1", "train.max_steps=150", "checkpoint.every_steps=3",
    "checkpoint.keep=2", "eval.every_steps=20", "task.eval_size=21",
)  # fmt: skip


def trace_to(path):
    def traced(method, enter, leave):
        def call(*arguments):
            os.write(trace, enter)
            result = method(*arguments)
            os.write(trace, leave)
            return result

        return call

    if os.environ.get("RANK", "0") == "0":
        trace = os.open(path, os.O_WRONLY | os.O_APPEND)
        Updater.step = traced(Updater.step, b"T", b"t")
        Saver._write = traced(Saver._write, b"S", b"s")


def storm(folder, ranks, kills, rng):
    landed, trace = Counter(), folder / "trace"
    for _ in range(kills):
        trace.write_text("")
        job = Job(*toy.train(folder / "killed", *SETTINGS), ranks=ranks, before=partial(trace_to, trace))
        # Most of a short launch is start-up, so a random delay is counted from a randomly chosen event.
        mark, count, delay = rng.choices(
            [("T", 0, 1.0), ("T", rng.randint(1, 7), 0.03), ("S", rng.randint(1, 2), 0.01)], [1, 5, 4]
        )[0]
        while trace.read_text().count(mark) < count:
            assert job.codes == [None] * ranks, f"the run ended before its kill:\n{job.output}"
            time.sleep(0.002)
        time.sleep(0.05 * (count == 0) + rng.uniform(0, delay))
        job.signal(signal.SIGKILL)
        assert -signal.SIGKILL in job.wait().codes, job.output
        marks = trace.read_text()
        saving, stepping = marks.count("S") > marks.count("s"), marks.count("T") > marks.count("t")
        landed["mid-save" if saving else "mid-step" if stepping else "elsewhere"] += 1
    reached = saved_steps(folder / "killed")[-1]
    for name in ("killed", "undisturbed"):
        Job(*toy.train(folder / name, *SETTINGS), ranks=ranks).wait(timeout=1200).expect(0)
    for file in ("model.safetensors", "ema.safetensors", "optimizer.safetensors"):
        assert_same_weights(folder / "killed", folder / "undisturbed", file=file)
    print(f"{ranks} rank(s): {kills} kills {dict(landed)} over {reached} steps; bit-identical", flush=True)
    return landed


def main(kills=100):
    rng, landed = random.Random(0), Counter()
    run("--list")
    for ranks in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            landed += storm(Path(folder), ranks, int(kills) // 2, rng)
    print(f"in all: {dict(landed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
