"""The CPU time to load a run, and to open it for training, as its history grows. Imports are left out.

python -m benchmarks.long_history

Each evaluation holds a confusion matrix of 1,000 classes, and comes with 100 lines of `metrics.jsonl`.
"""

import json
import logging
import os
import shutil
import tempfile
import time
from pathlib import Path

import engines
from engines.runtime.storage import read_json_lines
from engines.saving.run_folder import RunFolder
from engines.saving.scoreboard import Scoreboard
from tests.support import toy


def quickest(func):
    def seconds():
        started = time.process_time()
        func()
        return time.process_time() - started

    return min(seconds() for _ in range(5))


def main():
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder)
        engine = engines.Engine(toy.CONFIG, overrides=["train.max_steps=1"], run_dir=run_dir)
        engine.train()
        first, line = run_dir / "eval_history/epoch_0_step_1", read_json_lines(run_dir / "metrics.jsonl")[0]
        metrics = json.loads((first / "val/metrics.json").read_text())
        metrics["confusion"] = {"classes": list(range(1000)), "matrix": [[0] * 1000] * 1000}
        (first / "val/metrics.json").write_text(json.dumps(metrics, indent=1))

        def open_for_training():
            RunFolder(run_dir).rewind(10**9, (run_dir / "config.yaml").read_text())
            Scoreboard(run_dir, engine.config.checkpoint)

        for count in (1, 100, 1000):
            for step in range(2, count + 1):
                if not (copy := first.with_name(f"epoch_0_step_{step}")).exists():
                    shutil.copytree(first, copy, copy_function=os.link)
            lines = (json.dumps(line | {"step": step + 1}) + "\n" for step in range(100 * count))
            (run_dir / "metrics.jsonl").write_text("".join(lines))
            load, resume = quickest(lambda: engines.load(run_dir, config=toy.CONFIG)), quickest(open_for_training)
            print(f"{count:>5} evaluations: load {load * 1e3:.0f} ms, opening for training {resume * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
