"""Each demo's step time, wait for data and inference time, on whichever device Accelerate finds.

python -m benchmarks.recipe_speed [PRESET ...]

`benchmarks.gpu` measures the large networks.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path

import torch

import engines
from engines.runtime.devices import default_device
from engines.runtime.storage import read_json_lines

DEMOS = ["image/digits", "mesh/demo", "volume/demo", "lidar/demo", "deform/demo", "fusion/demo"]
WARM_UP, STEPS = 10, 40
OVERRIDES = [f"train.max_steps={STEPS}", f"log.every_steps={WARM_UP}", "eval.sets=[]", "checkpoint.every_steps=1000"]


def measure(preset, run_dir):
    engines.Engine(preset, overrides=OVERRIDES, run_dir=run_dir).train()
    lines = [line for line in read_json_lines(run_dir / "metrics.jsonl") if line["step"] > WARM_UP]
    data, compute = (sum(line[f"seconds/{activity}"] for line in lines) for activity in ("data", "compute"))
    model = engines.load(run_dir)
    started = time.perf_counter()
    inputs = len(model.predict(run_dir / "samples"))
    return (
        f"{(data + compute) / (STEPS - WARM_UP) * 1e3:7.1f} ms/step, {data / (data + compute):4.0%} of it data wait, "
        f"{(time.perf_counter() - started) / inputs * 1e3:7.1f} ms/input"
    )


def main(*presets):
    logging.disable(logging.INFO)
    print(f"{default_device().type}, {torch.get_num_threads()} threads")
    for preset in presets or DEMOS:
        with tempfile.TemporaryDirectory() as run_dir:
            print(f"{preset:<14}{measure(preset, Path(run_dir))}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
