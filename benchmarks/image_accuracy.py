"""Accuracy and wall time of the classification presets' last checkpoints.

python -m benchmarks.image_accuracy GROCERY10_FOLDER [PRESET ...]
"""

import sys
import tempfile
import time

from engines import Engine


def main(root, *presets):
    for preset in presets or ("image/digits", "image/folder", "image/finetune"):
        overrides = [] if preset == "image/digits" else [f"task.root={root}"]
        with tempfile.TemporaryDirectory() as run_dir:
            wall, cpu = time.perf_counter(), time.process_time()
            result = Engine(preset, overrides=overrides, run_dir=run_dir).train()
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"{preset}: accuracy {result.metrics['val/accuracy']:.3f} in {wall:.0f} s ({cpu:.0f} CPU s)", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
