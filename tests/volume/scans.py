"""Small synthetic scans and datasets, and a way to train on them."""

import json

import nibabel
import numpy as np

from data.formats.scans import read_grid
from data.volume.cases import LabelRules, lay_truth, open_truth
from engines import Engine, load_config
from funcs.volume.task import VolumeTask

SPARSE_IDS = (0, 7, 300)
TINY = [
    "task.model.widths=[4, 8]", "task.plan.patch=[16, 16, 16]", "train.max_steps=2", "train.batch_size=2",
    "train.num_workers=0", "schedule.warmup_steps=0",
]  # fmt: skip


def phantom(seed=0, shape=(22, 18, 16)):
    """An image and its labels: a bright core (300) in a dimmer shell (7), off centre."""
    rng = np.random.default_rng(seed)
    centre = np.array(shape) / 2 + rng.uniform(-2, 2, 3)
    radius = np.linalg.norm((np.indices(shape).T - centre).T, axis=0)
    classes = (radius < 6.5).astype(int) + (radius < 4)
    image = 20 + 100 * classes + rng.uniform(0, 15, shape)
    return image.astype(np.float32), np.take(SPARSE_IDS, classes).astype(np.int16)


def save(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(array, np.diag([2.0, 2, 2, 1]) if affine is None else affine).to_filename(path)
    return path


def load(path):
    return np.asanyarray(nibabel.load(path).dataobj)


def labels_on(grid, case):
    scan = read_grid(case.images[0])
    return lay_truth(case, open_truth(case, scan, False, LabelRules()), scan, grid)


def write_dataset(root, count=5, channels=1):
    """In the nnU-Net v2 layout."""
    for number in range(count):
        image, labels = phantom(number)
        for channel in range(channels):
            save(root / f"imagesTr/case_{number}_{channel:04}.nii.gz", image * (channel + 1))
        save(root / f"labelsTr/case_{number}.nii.gz", labels)
    description = {
        "channel_names": {str(channel): "MRI" for channel in range(channels)},
        "labels": {"background": 0, "shell": 7, "core": 300},
    }
    (root / "dataset.json").write_text(json.dumps(description))
    return root


def planned(root, *overrides, derive=True):
    config = load_config("volume/decathlon", [*TINY, f"task.root={root}", *overrides])
    task = VolumeTask(config.task)
    task.config, task.run_dir = config, root.with_name("run")
    task.facts = task.derive_facts() if derive else {}
    return task


def train(run_dir, *overrides, preset="volume/decathlon"):
    engine = Engine(load_config(preset, [*TINY, *overrides]), "train", run_dir=run_dir)
    engine.train()
    return engine
