"""Clutter for the unlabelled background, so that a network trained on one clean template ignores what it never saw."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from data.volume.augment_settings import AugmentSettings
from data.volume.geometry import Vector, Warp
from models.warping import sample

_STAMPS = 5
_OCTAVES = 4


def background_layers(
    surroundings: Tensor,
    spacing: Vector,
    corner: Sequence[int],
    shape: Sequence[int],
    settings: AugmentSettings,
    rng: np.random.Generator,
) -> Iterator[Tensor]:
    """Layers for one output window. `surroundings` is the unwarped image, 0 where it is labelled."""
    if rng.random() < settings.stamping:
        for _ in range(_STAMPS):
            points = Warp.draw_stamp(surroundings.shape[1:], spacing, rng).source_coordinates(corner, shape)
            yield sample(surroundings[None], points[None])[0].mul_(rng.uniform(0, settings.background_level))
    if rng.random() < settings.texture:
        zoom = rng.uniform(0.1, 1) * settings.texture_frequency * spacing / spacing.min()
        axes = [
            (start + np.arange(side)) * z + rng.random() for start, side, z in zip(corner, shape, zoom, strict=True)
        ]
        octaves = [0.5**octave * perlin([axis * 0.5**octave for axis in axes], rng) for octave in range(_OCTAVES)]
        yield torch.stack(octaves).sum(0).mul_(2).remainder_(1).mul_(rng.uniform(0, settings.background_level))


def perlin(axes: Sequence[Vector], rng: np.random.Generator) -> Tensor:
    """Ken Perlin's gradient noise on the product of three coordinate lists.

    Both the fade and the offset from a lattice point factor by axis, so the noise is a few small matrix products.
    """
    offsets = [axis[:, None] - np.arange(np.floor(axis.min()), np.floor(axis.max()) + 2) for axis in axes]
    nearness = [np.clip(1 - np.abs(offset), 0, 1) for offset in offsets]
    fades = [t**3 * (t * (6 * t - 15) + 10) for t in nearness]
    gradients = rng.normal(size=(3, *(offset.shape[1] for offset in offsets)))
    gradients *= np.sqrt(2) / np.linalg.norm(gradients, axis=0)
    noise = torch.zeros([len(axis) for axis in axes])
    for direction, term in enumerate(torch.from_numpy(gradients).float()):
        for axis, (fade, offset) in enumerate(zip(fades, offsets, strict=True)):
            weights = torch.from_numpy(fade * offset if axis == direction else fade).float()
            term = torch.tensordot(term, weights, dims=([0], [1]))
        noise += term
    return noise
