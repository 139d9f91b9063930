"""UNet Studio's visual perception augmentation (F.-C. Yeh, arXiv:2308.02363), for whole volumes or patches.

The window is chosen first, and only the part of the source that it shows is worked on: a patch costs the same however
large its scan is. Lights and warps are still laid out over the whole volume.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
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
    flat_axes: Sequence[int] = ()  # along which the scan is too thin to be warped
    ignored: int | None = None  # the class index of voxels that nobody labelled

    @property
    def tensors(self) -> list[Tensor]:
        return [self.image, self.classes, *([] if self.target is None else [self.target])]

    @cached_property
    def centres(self) -> list[Tensor]:
        """For each foreground class that is present, (N, 3) voxels spread evenly over it."""
        classes = self.classes.numpy()
        boxes = enumerate(ndimage.find_objects(classes), 1)
        return [_spread(classes[box] == index, box) for index, box in boxes if box and index != self.ignored]

    @cached_property
    def annotated(self) -> Tensor:
        """(N, 3) voxels spread over what is labelled, background included; none if all of it is."""
        if self.ignored is None or (labelled := self.classes.numpy() != self.ignored).all():
            return torch.empty(0, 3, dtype=torch.long)
        return _spread(labelled, [slice(0, None)] * 3)

    @cached_property
    def surroundings(self) -> Tensor:
        unlabelled = self.image * (self.classes == 0)
        return unlabelled / unlabelled.max().clamp(min=1e-6)

    @cached_property
    def sparse(self) -> list[Tensor]:
        """Every n-th voxel of `tensors`."""
        step = self._sparse_step
        return [tensor[..., ::step, ::step, ::step] for tensor in self.tensors]

    def copy(self) -> "Source":
        """In memory."""
        image, classes, *target = (tensor.clone() for tensor in self.tensors)
        facts = self.is_template, self.flat_axes, self.ignored
        return Source(image, classes, self.spacing, target[0] if target else None, *facts)

    def region(self, start: Sequence[int], stop: Sequence[int], step: int = 1) -> Region:
        """A copy."""
        z, y, x = (slice(low, high, step) for low, high in zip(start, stop, strict=True))
        return self._copied([tensor[..., z, y, x] for tensor in self.tensors], start, step)

    def overview(self) -> Region:
        """A sparse copy of the whole volume."""
        return self._copied(self.sparse, [0, 0, 0], self._sparse_step)

    @property
    def _sparse_step(self) -> int:
        return max(1, round((self.classes.numel() / _OVERVIEW_VOXELS) ** (1 / 3)))

    def _copied(self, tensors: list[Tensor], start: Sequence[int], step: int) -> Region:
        image, classes, *target = (tensor.clone() for tensor in tensors)
        axes = [(axis + 0.5) * self.spacing[i] for i, axis in enumerate(window_axes(start, classes.shape, step))]
        return Region(image, classes, axes, *target)


@dataclass(frozen=True)
class Augmenter:
    settings: AugmentSettings
    patch: Sequence[int]
    foreground_share: float  # of patches, centred on a voxel of a random class
    mirrored_classes: Tensor  # what each class becomes when x is flipped

    def __call__(self, source: Source, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """A (channels, *patch) image in 0..1, with its (*patch) classes or (channels, *patch) continuous target."""
        settings, shape = self.settings, np.array(source.classes.shape)
        warp = Warp.draw(source.classes.shape, source.spacing, settings, rng, source.flat_axes)
        corner = self._choose_corner(source, warp, rng)
        points = warp.source_coordinates(corner, self.patch)

        start = np.clip(points.flatten(1).amin(1).floor().long().numpy() - 1, 0, shape - 1)
        stop = np.clip(points.flatten(1).amax(1).ceil().long().numpy() + 2, start + 1, shape)
        crop = source.region(start.tolist(), stop.tolist())
        overview = source.overview()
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
        else:
            voxels = source.annotated  # in a sparsely labelled scan, a patch at random would mostly teach nothing
        if len(voxels):
            corner = np.rint(warp.output_near(voxels[rng.integers(len(voxels))].numpy()) - np.array(self.patch) / 2)
        return np.clip(corner, 0, slack).astype(int).tolist()

    def _change_background(
        self, image: Tensor, classes: Tensor, source: Source, corner: list[int], rng: np.random.Generator
    ) -> Tensor:
        if rng.random() < self.settings.zero_background:
            return image * (classes > 0)
        if self.settings.stamping or self.settings.texture:
            unlabelled = (classes == 0).float()
            stamp = source.surroundings if self.settings.stamping else source.image  # without stamping it is not read
            for layer in background_layers(stamp, source.spacing, corner, self.patch, self.settings, rng):
                image.addcmul_(layer * unlabelled, (1 - image).clamp_(min=0.1))
        return image.clamp_(max=1)

    def _mirror(self, image: Tensor, target: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        dims = ["zyx".index(axis) - 3 for axis in sorted(set(self.settings.mirror_axes)) if rng.random() < 0.5]
        if not target.is_floating_point():
            target = self.mirrored_classes[target.long()] if -1 in dims else target.long()
        return (image.flip(dims), target.flip(dims)) if dims else (image, target)


def _spread(members: NDArray[np.bool_], box: Sequence[slice]) -> Tensor:
    places = np.flatnonzero(members)
    voxels = np.unravel_index(places[:: 1 + len(places) // _CENTRES_PER_CLASS], members.shape)
    return torch.from_numpy(np.stack(voxels, axis=1) + [side.start for side in box])


def _peaks(image: Tensor) -> Tensor:
    return image.amax((1, 2, 3), keepdim=True).clamp(min=1e-6)
