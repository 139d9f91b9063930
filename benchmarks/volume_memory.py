"""Peak memory of inferring a 512×512×300 scan with 100 classes, through the command line.

The model is small, has random weights and works at the scan's own spacing: what is measured is the logits, which would
take 31 GB if held at once. Windows do not overlap by default, which saves time and changes nothing that is held.
Further `key=value` arguments go to the command.
"""

import resource
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np

from data.formats.scans import Grid, read_grid, write_volume
from data.volume.intensity import Normalisation
from data.volume.plan import Plan
from engines import load_config, save_weights
from models.volume.unet import UNet

SHAPE = (512, 512, 300)
CLASSES = 100
PATCH = [64, 64, 64]
ARCHITECTURE = f"conv4,ks1,relu / max_pool+conv4,ks1,relu+upsample / conv{CLASSES},ks1"


def main():
    ids = list(range(CLASSES))
    plan = Plan([Normalisation("zscore")], [1.0] * 3, PATCH, "sliding_window", PATCH, ids, list(map(str, ids)), [])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        facts = {"plan": asdict(plan), "architecture": ARCHITECTURE}
        save_weights(folder / "model", load_config("volume/decathlon"), facts, UNet(ARCHITECTURE, 1).state_dict())
        x, y, z = (np.sin(np.arange(side) / 40, dtype=np.float32) for side in SHAPE)
        (folder / "scans").mkdir()
        scan = (1000 * (x[:, None, None] * y[:, None] + z)).astype(np.int16)
        write_volume(folder / "scans/large.nii", scan, Grid(SHAPE, np.eye(4)))
        del scan

        paths = ["--checkpoint", folder / "model", "--input_dir", folder / "scans", "--output_dir", folder / "out"]
        command = [sys.executable, "-m", "engines.main", "--mode", "infer", *paths, "task.inference.overlap=0"]
        subprocess.run([*command, *sys.argv[1:]], check=True)
        assert read_grid(folder / "out/large.nii.labels.nii.gz").shape == SHAPE
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Peak resident memory {peak / 1e9:.2f} GB, {usage.ru_utime + usage.ru_stime:.0f} s of CPU")


if __name__ == "__main__":
    main()
