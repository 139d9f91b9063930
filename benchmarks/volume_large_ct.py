"""The cost of a training patch, and of inference, on a 512×512×300 CT with 101 classes.

    python -m benchmarks.volume_large_ct CT.nrrd WORK_DIR

The CT is enlarged to that size, and the body is cut into 100 boxes for labels. Patches are those of `volume/decathlon`
at the scan's own spacing. The model for inference works at 3 mm and is trained for two steps. Each part runs in a
process of its own, with one thread. Times are CPU time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from data.formats.scans import Grid, read_image, write_volume

SHAPE = (512, 512, 300)
PATCHES = """
import statistics, sys, time
from pathlib import Path
from engines import load_config
from funcs.volume.task import VolumeTask

config = load_config("volume/decathlon", [f"task.root={sys.argv[1]}", "task.cache_gb=0"])
task = VolumeTask(config.task)
task.config, task.run_dir = config, Path(sys.argv[2])
started = time.process_time()
task.facts = task.derive_facts()
task.streams()
print(f"  before the first patch: {time.process_time() - started:.1f} s")
dataset, seconds = task.training_sets()["train"], []
while len(seconds) < 200 and sum(seconds) < 10:
    started = time.process_time()
    dataset[0]
    seconds.append(time.process_time() - started)
print(f"  a patch: median {statistics.median(seconds):.4f} s, at most {max(seconds):.4f} s, of {len(seconds)}")
"""


def write_dataset(source, root):
    scan = read_image(source)
    small = scan.array[0].astype(np.int16)
    i, j, k = (
        index * n // side for index, n, side in zip(np.indices(small.shape), (5, 4, 5), small.shape, strict=True)
    )
    boxes = np.where(small > -500, 1 + i + 5 * j + 20 * k, 0).astype(np.uint8)
    enlarged = np.ix_(*(np.arange(new) * old // new for old, new in zip(small.shape, SHAPE, strict=True)))
    grid = Grid(SHAPE, np.diag([-0.76, -0.76, 1.13, 1]))
    for folder in ("imagesTr", "labelsTr"):
        (root / folder).mkdir(parents=True)
    noise = np.random.default_rng(0).integers(-20, 20, SHAPE, np.int16)
    write_volume(root / "imagesTr/a_0000.nii.gz", small[enlarged] + noise, grid)
    write_volume(root / "labelsTr/a.nii.gz", boxes[enlarged], grid)
    labels = {f"box_{label}" if label else "background": label for label in range(101)}
    (root / "dataset.json").write_text(json.dumps({"channel_names": {"0": "CT"}, "labels": labels}))


def usage_of(*arguments):
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("A command failed.")
    return usage


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ct", type=Path)
    parser.add_argument("work_dir", type=Path)
    arguments = parser.parse_args()
    work = arguments.work_dir.absolute()
    root, model = work / "data", work / "model"
    if not root.exists():
        write_dataset(arguments.ct, root)
    if not model.exists():
        settings = [f"task.root={root}", "task.plan.spacing=[3,3,3]", "train.max_steps=2", "schedule.warmup_steps=1"]
        command = ["--mode", "train", "--config", "volume/decathlon", "--run_dir", model, *settings]
        usage_of("-m", "engines.main", *command)
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        usage_of("-c", PATCHES, root, scratch)
        paths = ["--checkpoint", model, "--input_dir", root / "imagesTr", "--output_dir", Path(scratch, "out")]
        usage = usage_of("-m", "engines.main", "--mode", "infer", *paths)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(f"  inference, with start-up: {usage.ru_utime + usage.ru_stime:.1f} s and {peak:.1f} GB")


if __name__ == "__main__":
    main()
