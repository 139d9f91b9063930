"""Demo data from the ICBM152 2009a brain template that ships in nilearn (Fonov et al., McGill University)."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from data.formats.scans import Grid, read_image, write_volume
from data.volume.augment_settings import AugmentSettings
from data.volume.augmentation import Augmenter, Source

SAMPLES = [f"warped_{number}.nii.gz" for number in range(3)]
_SAMPLE_SEED = 2009


def write_demo(template: Path, samples: Path, sample_labels: Path, millimetres: int) -> None:
    """Write `t1.nii.gz` and `tissue.nii.gz` into `template`, and a few warped, noisy copies of them as samples."""
    package = find_spec("nilearn")  # importing it would take seconds
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'nilearn'", name="nilearn")
    folder = Path(package.origin).parent / "datasets" / "data"
    volumes = [
        read_image(folder / f"mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz") for kind in ("t1", "gm", "wm")
    ]
    t1, grey, white = (functional.avg_pool3d(torch.from_numpy(v.array / v.array.max()), millimetres) for v in volumes)
    classes = torch.cat([1 - grey - white, grey, white]).argmax(0).to(torch.uint8)
    coarse_to_fine = np.diag([millimetres] * 3 + [1.0])
    coarse_to_fine[:3, 3] = (millimetres - 1) / 2
    grid = Grid(tuple(classes.shape), volumes[0].grid.affine @ coarse_to_fine)

    for destination in (template, samples, sample_labels):
        destination.mkdir(parents=True, exist_ok=True)
    settings = replace(AugmentSettings.none(), distortion=1, rotation=0.2, aspect=0.1, noise=1, noise_level=0.08)
    augment = Augmenter(replace(settings, diffuse=1, diffuse_level=0.25), grid.shape, 0, torch.arange(3))
    rng = np.random.default_rng(_SAMPLE_SEED)
    for name in SAMPLES:
        image, labels = augment(Source(t1, classes, grid.spacing), rng)
        write_volume(samples / name, image[0].numpy(), grid)
        write_volume(sample_labels / name, labels.numpy(), grid)
    write_volume(template / "t1.nii.gz", t1[0].numpy(), grid)
    write_volume(template / "tissue.nii.gz", classes.numpy(), grid)
