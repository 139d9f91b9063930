"""A training step of `lidar/semantickitti_small` here and in another checkout, taking turns.

    git worktree add ../released d9aa093
    python -m benchmarks.lidar_step SEMANTICKITTI_ROOT ../released

Both train through the engine on the same samples, one thread each, and pass the turn every few steps. Times are the
training process's CPU time. With the preset's one loader worker that is the step's length, as long as the worker has
a core and keeps up. With no worker it is all the work.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS_PER_TURN = 4


def train_in_turns(root, workers, turns):
    """In a child: at the end of each turn, print its CPU seconds and wait for a line."""
    import engines
    from funcs.lidar.task import LidarTask

    loss, started = LidarTask.loss, [time.process_time()]

    def timed_loss(task, *arguments):
        if len(started) % STEPS_PER_TURN == 0:
            print(f"turn {time.process_time() - started[-STEPS_PER_TURN]}", flush=True)
            if not input():
                sys.exit()
        started.append(time.process_time())
        return loss(task, *arguments)

    LidarTask.loss = timed_loss
    overrides = [f"task.root={root}", f"train.num_workers={workers}", f"train.steps_per_epoch={turns * 10}"]
    with tempfile.TemporaryDirectory() as folder:
        engines.Engine("lidar/semantickitti_small", overrides=overrides, run_dir=folder).train()


def next_turn(child):
    for line in child.stdout:
        if line.startswith("turn "):
            return float(line.split()[1]) / STEPS_PER_TURN
    sys.exit("A training run ended early. Try the preset on its own in each checkout.")


def compare(root, trees, workers, turns):
    code = f"import runpy; runpy.run_path({__file__!r})['train_in_turns']({str(root)!r}, {workers}, {turns})"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}
    children = [subprocess.Popen([sys.executable, "-c", code], cwd=tree, env=environment, **pipes) for tree in trees]
    seconds = [[next_turn(child)] for child in children]
    for _ in range(turns):
        for child, times in zip(children, seconds, strict=True):
            print("go", file=child.stdin, flush=True)
            times.append(next_turn(child))
    for child in children:
        child.communicate("\n")
    other, ours = (times[2:] for times in seconds)  # after start-up, and a turn to warm up
    low, middle, high = statistics.quantiles([a / b for a, b in zip(other, ours, strict=True)])
    print(
        f"{workers} worker(s): {statistics.mean(other) * 1e3:.0f} ms there, {statistics.mean(ours) * 1e3:.0f} ms here; "
        f"{middle:.2f} times as fast (quartiles {low:.2f} to {high:.2f})",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("other_checkout", type=Path)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 0])
    arguments = parser.parse_args()
    for workers in arguments.workers:
        trees = [arguments.other_checkout, Path(__file__).resolve().parent.parent]
        compare(arguments.root.resolve(), trees, workers, arguments.turns)


if __name__ == "__main__":
    main()
