"""`segmentation/frozen` with an empty cache, beside the same network with its backbone run on every crop.

python -m benchmarks.segmentation_frozen CAMVID_FOLDER [cached | uncached]

The time is CPU time of training with its closing validation, and the score is that of the test photos.
"""

import sys
import tempfile
import time

from engines import Engine

# Running the backbone on every crop allows true zoom and mirroring, so that run has both.
UNCACHED = ["task.cache_features=false", "task.crop=224", "task.widths=[12,24,48,64]", "task.augment.zoom=1.3"]
UNCACHED += ["task.augment.flip=true", "train.max_steps=300", "train.batch_size=4", "checkpoint.every_epochs=5"]


def main(root, *names):
    seconds = {}
    for name in names or ("cached", "uncached"):
        with tempfile.TemporaryDirectory() as folder:
            overrides = [f"task.root={root}", *(UNCACHED if name == "uncached" else [f"task.cache_dir={folder}/cache"])]
            start = time.process_time()
            result = Engine("segmentation/frozen", overrides=overrides, run_dir=f"{folder}/run").train()
            seconds[name] = time.process_time() - start
            test = Engine(None, "eval", overrides=["eval.sets=[test]"], run_dir=f"{folder}/run").eval()["test"]
        scores = f"mIoU {result.metrics['val/miou']:.3f} in validation and {test['miou']:.3f} in test"
        print(f"{name}: {scores}, trained in {seconds[name]:.0f} CPU s", flush=True)
    if len(seconds) == 2:
        print(f"Ratio: {seconds['cached'] / seconds['uncached']:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
