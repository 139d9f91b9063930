"""Train, resume, evaluate and infer with one preset on pretend devices, and list what real ones would object to.

python -m tests.devices.check deform/smoke [dotted.key=value ...] [--modes cuda bf16 fp16 deterministic mps] [--trace]
"""

import argparse
import logging
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch

import engines
from engines.runtime.run_log import log
from engines.train.step import Updater
from tests.devices.pretend import pretending

MODES = {
    "cuda": ("cuda", ["precision=no"]),
    "bf16": ("cuda", ["precision=bf16"]),
    "fp16": ("cuda", ["precision=fp16"]),
    "deterministic": ("cuda", ["precision=no", "deterministic=true"]),
    "bf16-deterministic": ("cuda", ["precision=bf16", "deterministic=true"]),
    "mps": ("mps", []),
    "mps-bf16": ("mps", ["precision=bf16"]),
    "mps-fp16": ("mps", ["precision=fp16"]),
}
USUAL_MODES = ["cuda", "bf16-deterministic", "fp16", "mps"]
RESULTS = ("ckpts", "logs", "eval", "eval_history", "infer", "config.yaml", "metrics.jsonl", "status.json")


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    waits: Counter = field(default_factory=Counter)  # of the step with the most, on CUDA
    operations: int = 0  # per step
    cpu_seconds: float = 0.0

    def __str__(self):
        lines = [
            f"{len(self.faults)} faults, {self.waits.total()} host waits and {self.operations} operations in a step "
            f"({self.cpu_seconds:.1f} CPU s)",
            *(f"  FAULT {fault}" for fault in self.faults),
            *(f"  wait {times:3} x {place}" for place, times in self.waits.most_common()),
        ]
        return "\n".join(lines)


def check(config, mode, run_dir, overrides=(), task=None):
    """Changes the process for good: see `tests.devices.pretend`."""
    kind, mode_overrides = MODES[mode]
    started, crashes = time.process_time(), []
    with pretending(kind) as watch:
        take_step = Updater.step

        def step(*args, **kwargs):
            with watch.counting_waits():
                return take_step(*args, **kwargs)

        try:
            with mock.patch.object(Updater, "step", step):
                crashes += _use(config, [*overrides, *mode_overrides], Path(run_dir), task, kind)
        except Exception:
            crashes.append(traceback.format_exc(limit=-12))
    waits = max(watch.steps, key=Counter.total, default=Counter()) if kind == "cuda" else Counter()
    operations = watch.operations // max(len(watch.steps), 1)
    return Findings([*watch.faults, *crashes], waits, operations, time.process_time() - started)


def _use(config, overrides, run_dir, task, kind):
    for steps in (1, 2):
        quiet = ["eval.sets=[]", "checkpoint.best_metric=null", "eval.patience=null", "log.trackers=[]"]
        engine = engines.Engine(
            config, task=task, overrides=[*quiet, *overrides, f"train.max_steps={steps}"], run_dir=run_dir
        )
        engine.train()
        assert {parameter.device.type for parameter in engine.model.parameters()} == {kind}
    scored = ["eval.sets=null", "eval.max_samples=2", *overrides]
    engine = engines.Engine(config if task else None, "eval", task=task, overrides=scored, run_dir=run_dir)
    engine.eval()
    if not (run_dir / "samples").is_dir():
        return []
    lines = engine.infer(run_dir / "samples")
    return [f"infer {line['input']}: {line['error']}" for line in lines if "error" in line]


def check_modes(config, modes, overrides=()):
    """Yields (mode, findings). The modes share the data that a demo prepares in its run folder."""
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder, "run")
        for mode in modes:
            for path in (run_dir / name for name in RESULTS):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            yield mode, check(config, mode, run_dir, overrides)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", help="a preset or a YAML file")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=USUAL_MODES)
    parser.add_argument(
        "--trace", action="store_true", help="slower: trace what a backward pass does to its forward line"
    )
    options = parser.parse_args()
    log.setLevel(logging.ERROR)
    torch.set_num_threads(1)
    torch.set_anomaly_enabled(options.trace, False)
    failed, shown = False, None
    for mode, findings in check_modes(options.config, options.modes, options.overrides):
        repeats = findings.waits and findings.waits == shown and not findings.faults
        print(f"== {mode}: {str(findings).splitlines()[0] if repeats else findings}", flush=True)
        failed, shown = failed or bool(findings.faults), shown or findings.waits
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
