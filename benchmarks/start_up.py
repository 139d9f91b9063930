"""Start-up costs: one step as a command, `--help`, a mistyped flag, and a start or resume on 100 million samples.

python -m benchmarks.start_up

Every figure is the CPU time of a fresh interpreter on one thread, from its start to its exit.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOY = ROOT / "tests/support/toy.yaml"
BASELINE = "import torch, accelerate; torch.optim.AdamW([torch.zeros(1, requires_grad=True)])"
REPEATS = 3
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true", "PYTHONDONTWRITEBYTECODE": ""}


def cost(*arguments, code=0):
    """CPU seconds, and peak MB."""
    command, quiet = [sys.executable, *map(str, arguments)], subprocess.DEVNULL
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, stdout=quiet, stderr=quiet).pid, 0)
    if os.waitstatus_to_exitcode(status) != code:
        sys.exit(f"This failed: {' '.join(command)}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024


def jumping(step, *arguments):
    """Runs the command line, whose first checkpoint claims that many steps."""
    from engines.main import main
    from engines.train.loop import Training

    conclude = Training._conclude

    def concluding(self, state):
        self.step = max(self.step, int(step))
        return conclude(self, state)

    Training._conclude = concluding
    sys.exit(main(arguments))


def main(folder):
    one_step = ("-m", "engines.main", "--mode", "train", "--config", "examples/moons.yaml", "train.max_steps=1")
    pairs = [(cost("-c", BASELINE)[0], cost(*one_step, "--run_dir", folder / str(n))[0]) for n in range(REPEATS)]
    baseline, ours = map(min, zip(*pairs, strict=True))
    print(f"importing torch and accelerate, and making an AdamW: {baseline:.2f} s")
    print(
        f"one step of examples/moons.yaml, with its evaluation, save and report: {ours:.2f} s, {ours / baseline:.2f}x"
    )
    for flag, code in {"--help": 0, "--mdoe": 2}.items():
        print(f"{flag}: {cost('-m', 'engines.main', flag, code=code)[0]:.2f} s")
    program = "import sys, benchmarks.start_up as this; this.jumping(*sys.argv[1:])"
    for size in (1_000, 100_000_000):
        command = ("--mode", "train", "--config", TOY, "--run_dir", folder / f"toy_{size}", f"task.size={size}")
        for what in ("start", "resume 90% into the fourth epoch"):
            seconds, megabytes = cost("-c", program, size * 39 // 100, *command, "train.max_minutes=0", "eval.sets=[]")
            print(f"{size:>11,} samples, {what}, one step and a save: {seconds:.2f} s, peak {megabytes} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
