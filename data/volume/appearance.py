"""The augmentation steps that come before the warp: contrast, resolution, missing parts, noise and lighting."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data.volume.augment_settings import AugmentSettings
from data.volume.background import perlin
from data.volume.geometry import Vector, random_factor, squared_distance
from data.volume.simulation import Contrast, blur_twice

_MAX_SHARPENING = 1.5  # times the detail that a blur removes
_KEPT_BY_TRUNCATION = 0.25  # of the slices, at least


@dataclass
class Region:
    """Part of a source volume, changed in place."""

    image: Tensor  # (channels, Z, Y, X)
    classes: Tensor  # (Z, Y, X)
    axes: list[Tensor]  # broadcastable millimetres from the volume's corner
    target: Tensor | None = None  # a continuous target

    def erase_labels(self, where: Tensor) -> None:
        self.classes.masked_fill_(where, 0)
        if self.target is not None:
            self.target.masked_fill_(where, 0)


def change_contrast(
    crop: Region, overview: Region, classes: int | None, settings: AugmentSettings, rng: np.random.Generator
) -> None:
    """`overview` is a sparse sample of the whole volume: it sets the scale, which so does not depend on the crop.

    The tissue map comes from the `classes` labels, or from the blurred image when that is None.
    """
    if rng.random() < settings.simulate_modality:
        for fine, coarse in zip(crop.image, overview.image, strict=True):
            contrast = Contrast.draw(classes or 0, rng)
            levels = [contrast.class_levels[r.classes.int()] for r in (crop, overview)] if classes else [fine, coarse]
            simulated, sparse = contrast(fine, blur_twice(levels[0])), contrast(coarse, levels[1])
            labelled = sparse[overview.classes > 0]
            low, high = (labelled if len(labelled) > 1 else sparse).aminmax()
            for channel, values in ((fine, simulated), (coarse, sparse)):
                channel.copy_(values.sub_(low).div_((high - low).clamp(min=1e-6)).clamp_(0, 1))
    if rng.random() < settings.gamma:
        for fine, coarse, gamma in zip(
            crop.image, overview.image, random_factor(0.5, len(crop.image), rng), strict=True
        ):
            fine.pow_(gamma)
            coarse.pow_(gamma)


def degrade(crop: Region, extent: Vector, settings: AugmentSettings, rng: np.random.Generator) -> None:
    """Sharpening, low resolution, occlusion and truncation. `extent` is the whole volume's size in millimetres."""
    if rng.random() < settings.sharpen:
        amount = rng.uniform(0, _MAX_SHARPENING)
        for channel in crop.image:
            channel.add_(channel - blur_twice(channel), alpha=amount).clamp_(0, 1)
    for axis in (1, 2, 3):
        if rng.random() < settings.low_resolution:
            crop.image = _halve_and_restore(crop.image, axis)
    if rng.random() < settings.occlusion:
        radius = rng.uniform(0.1, 0.2) * extent[2]
        hidden = (squared_distance(crop.axes, rng.random(3) * extent) <= radius**2) & (crop.classes > 0)
        crop.image.masked_fill_(hidden, rng.uniform(0, 2))
        crop.erase_labels(hidden)
    if rng.random() < settings.truncation:
        cuts = rng.uniform(0, 0.5, 2)
        bottom, top = cuts * min(1, (1 - _KEPT_BY_TRUNCATION) / cuts.sum()) * extent[0]
        lost = (crop.axes[0] < bottom) | (crop.axes[0] > extent[0] - top)
        crop.image.masked_fill_(lost, 0)
        crop.erase_labels(lost)


def light(regions: Sequence[Region], extent: Vector, settings: AugmentSettings, rng: np.random.Generator) -> None:
    """Noise, then ambient, diffuse and specular light; the same lights fall on every region."""
    if rng.random() < settings.noise:
        for region in regions:
            region.image.add_(torch.from_numpy(rng.random(region.image.shape, np.float32)), alpha=settings.noise_level)
    if rng.random() < settings.ambient:
        ambient = rng.uniform(0, settings.ambient_level)
        for region in regions:
            region.image += ambient
    if rng.random() < settings.diffuse:
        direction = rng.normal(size=3)
        slope = 2 * settings.diffuse_level * direction / np.linalg.norm(direction) / extent.max()
        for region in regions:
            z, y, x = (slope[i] * (axis - extent[i] / 2) for i, axis in enumerate(region.axes))
            region.image *= (1 + z + y + x).clamp_(min=0)
    if rng.random() < settings.specular:
        source, depth = rng.uniform(0.4, 0.6, 3) * extent, settings.specular_level
        for region in regions:
            phase = squared_distance(region.axes, source).sqrt_().mul_(np.pi / extent.max())
            region.image *= phase.cos_().mul_(depth).add_(1 - depth)


def bias_field(shape: Sequence[int], cell: Vector, level: float, rng: np.random.Generator) -> Tensor:
    """A smooth random factor, like a receive coil's. `cell` is its scale in voxels."""
    axes = [np.arange(side) / size + rng.random() for side, size in zip(shape, cell, strict=True)]
    return perlin(axes, rng).mul_(rng.uniform(0, level)).exp_()


def _halve_and_restore(image: Tensor, axis: int) -> Tensor:
    """Means of pairs along `axis`, enlarged again linearly."""
    side = image.shape[axis]
    lines = image.movedim(axis, 0)
    lines = torch.cat([lines, lines[-1:]]) if side % 2 else lines
    coarse = (lines[::2] + lines[1::2]).mul_(0.5)
    before, after = torch.cat([coarse[:1], coarse[:-1]]), torch.cat([coarse[1:], coarse[-1:]])
    restored = torch.stack([coarse.lerp(before, 0.25), coarse.lerp(after, 0.25)], dim=1)
    return restored.flatten(0, 1)[:side].movedim(0, axis).contiguous()
