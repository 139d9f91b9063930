"""UNet Studio's visual perception augmentation (F.-C. Yeh, arXiv:2308.02363), for whole volumes or patches.

The window is chosen first, and only the part of the source that it shows is worked on: a patch costs the same however
large its scan is. Lights and warps are still laid out over the whole volume.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from data.volume.appearance import Region, bias_field, change_contrast, degrade, light
from data.volume.augment_settings import AugmentSettings
from data.volume.background import background_layers
from data.volume.geometry import Vector, Warp, random_factor, window_axes
from models.warping import sample, sample_by_vote

_OVERVIEW_VOXELS = 16**3
_CENTRES_PER_CLASS = 2000
_BIAS_CELL = 0.3  # of the longest side: the scale on which a bias field varies


@dataclass(frozen=True)
class Source:
    """A labelled volume on the model grid."""

    image: Tensor  # (channels, Z, Y, X) in 0..1
    classes: Tensor  # (Z, Y, X) class indices; with a continuous target, 1 where that is not 0
    spacing: Vector
    target: Tensor | None = None
    is_template: bool = True  # its labels describe all tissue, so modality simulation may use them

    @cached_property
    def centres(self) -> list[Tensor]:
        """For each foreground class that is present, (N, 3) voxels spread evenly over it."""
        voxels = self.classes.nonzero()
        classes = self.classes[self.classes > 0]
        members = [voxels[classes == index] for index in classes.unique()]
        return [group[:: 1 + len(group) // _CENTRES_PER_CLASS].clone() for group in members]

    @cached_property
    def surroundings(self) -> Tensor:
        unlabelled = self.image * (self.classes == 0)
        return unlabelled / unlabelled.max().clamp(min=1e-6)

    def region(self, start: Sequence[int], stop: Sequence[int], step: int = 1) -> Region:
        """A copy."""
        box = [slice(low, high, step) for low, high in zip(start, stop, strict=True)]
        classes = self.classes[*box].clone()
        axes = [(axis + 0.5) * self.spacing[i] for i, axis in enumerate(window_axes(start, classes.shape, step))]
        target = None if self.target is None else self.target[:, *box].clone()
        return Region(self.image[:, *box].clone(), classes, axes, target)


@dataclass(frozen=True)
class Augmenter:
    settings: AugmentSettings
    patch: Sequence[int]
    foreground_share: float  # of patches, centred on a voxel of a random class
    mirrored_classes: Tensor  # what each class becomes when x is flipped

    def __call__(self, source: Source, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """A (channels, *patch) image in 0..1, with its (*patch) classes or (channels, *patch) continuous target."""
        settings, shape = self.settings, np.array(source.classes.shape)
        warp = Warp.draw(source.classes.shape, source.spacing, settings, rng)
        corner = self._choose_corner(source, warp, rng)
        points = warp.source_coordinates(corner, self.patch)

        start = np.clip(points.flatten(1).amin(1).floor().long().numpy() - 1, 0, shape - 1)
        stop = np.clip(points.flatten(1).amax(1).ceil().long().numpy() + 2, start + 1, shape)
        crop = source.region(start.tolist(), stop.tolist())
        overview = source.region([0, 0, 0], shape.tolist(), max(1, round((shape.prod() / _OVERVIEW_VOXELS) ** (1 / 3))))
        tissues = len(self.mirrored_classes) if source.is_template and source.target is None else None
        change_contrast(crop, overview, tissues, settings, rng)
        degrade(crop, shape * source.spacing, settings, rng)
        peak = _peaks(overview.image)
        light([crop, overview], shape * source.spacing, settings, rng)
        # Back to the peak from before the lights, which is the scale that inference will see.
        gain = torch.from_numpy(random_factor(settings.gain, len(peak), rng)).view_as(peak)
        crop.image *= (gain * peak / _peaks(overview.image)).float()

        points = points.sub_(torch.from_numpy(start).view(3, 1, 1, 1))[None]
        image = sample(crop.image[None], points)[0].clamp_(0, 1)
        classes = sample_by_vote(crop.classes[None], points)[0]
        image = self._change_background(image, classes, source, corner, rng)
        if rng.random() < settings.bias_field:
            cell = _BIAS_CELL * (shape * source.spacing).max() / source.spacing
            image.mul_(bias_field(self.patch, cell, settings.bias_field_level, rng)).clamp_(max=1)
        return self._mirror(image, classes if crop.target is None else sample(crop.target[None], points)[0], rng)

    def _choose_corner(self, source: Source, warp: Warp, rng: np.random.Generator) -> list[int]:
        slack = np.maximum(np.subtract(source.classes.shape, self.patch), 0)
        # Drawn past the ends and clipped, or voxels near the faces would hardly ever be seen.
        reach = np.array(self.patch) // 4
        corner = rng.integers(-reach, slack + reach + 1)
        if slack.any() and rng.random() < self.foreground_share and source.centres:
            voxels = source.centres[rng.integers(len(source.centres))]
            corner = np.rint(warp.output_near(voxels[rng.integers(len(voxels))].numpy()) - np.array(self.patch) / 2)
        return np.clip(corner, 0, slack).astype(int).tolist()

    def _change_background(
        self, image: Tensor, classes: Tensor, source: Source, corner: list[int], rng: np.random.Generator
    ) -> Tensor:
        if rng.random() < self.settings.zero_background:
            return image * (classes > 0)
        if self.settings.stamping or self.settings.texture:
            unlabelled = (classes == 0).float()
            for layer in background_layers(source.surroundings, source.spacing, corner, self.patch, self.settings, rng):
                image.addcmul_(layer * unlabelled, (1 - image).clamp_(min=0.1))
        return image.clamp_(max=1)

    def _mirror(self, image: Tensor, target: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        dims = ["zyx".index(axis) - 3 for axis in sorted(set(self.settings.mirror_axes)) if rng.random() < 0.5]
        if not target.is_floating_point():
            target = self.mirrored_classes[target.long()] if -1 in dims else target.long()
        return (image.flip(dims), target.flip(dims)) if dims else (image, target)


def _peaks(image: Tensor) -> Tensor:
    return image.amax((1, 2, 3), keepdim=True).clamp(min=1e-6)
