"""Start-up costs: `--help`, a mistyped flag, and starting or resuming on 1,000 and on 100 million samples.

python -m benchmarks.start_up
"""

import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from engines.train.loop import Training
from tests.support import toy
from tests.support.processes import run


def probe(result_file, jump_to):
    """Notes the peak memory at the end. With `jump_to`, the first checkpoint claims that many steps."""
    conclude = Training._conclude

    def concluding(self, state):
        self.step = max(self.step, jump_to)
        Path(result_file).write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024))
        return conclude(self, state)

    Training._conclude = concluding


def main():
    for flag in ("--help", "--mdoe"):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "engines.main", flag], capture_output=True)
        print(f"{flag}: {time.perf_counter() - started:.2f} s")
    run("--list")  # starts the fork server, so that the times below leave out importing torch
    for size in (1_000, 100_000_000):
        with tempfile.TemporaryDirectory() as folder:
            command = toy.train(f"{folder}/run", f"task.size={size}", "train.max_minutes=0", "eval.sets=[]")
            for what in ("start", "resume 90% into the fourth epoch"):
                started = time.perf_counter()
                run(*command, before=partial(probe, f"{folder}/memory", size * 39 // 100))
                seconds, megabytes = time.perf_counter() - started, Path(folder, "memory").read_text()
                print(f"{size:>11,} samples, {what}, one step and a save: {seconds:.2f} s, peak {megabytes} MB")


if __name__ == "__main__":
    main()
