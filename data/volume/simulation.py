"""UNet Studio's modality simulation: a random contrast, made from an image's intensity and its tissue classes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_TERMS = 20
_EMPTY_BELOW = 0.02


@dataclass(frozen=True)
class Contrast:
    """(Σ w · x^a · z^b · (1-x)^g · (1-z)^h)^γ of the intensity x and the tissue level z."""

    class_levels: Tensor
    coefficients: Tensor  # (7, 7): the sum multiplied out, by powers of (x - ½) and (z - ½)
    gamma: float

    @classmethod
    def draw(cls, classes: int, rng: np.random.Generator) -> "Contrast":
        def expanded(rising: int, falling: int) -> np.ndarray:
            roots = [-0.5] * rising + [0.5] * falling
            return np.pad(np.polynomial.polynomial.polyfromroots(roots) * (-1) ** falling, (0, 6 - len(roots)))

        coefficients = np.zeros((7, 7))
        for _ in range(_TERMS):
            a, b = divmod(int(rng.integers(1, 16)), 4)  # not both 0
            g, h = (int(power) for power in rng.integers(4, size=2))
            coefficients += rng.random() * np.outer(expanded(a, g), expanded(b, h))
        levels = torch.from_numpy(rng.uniform(0.4, 0.6, classes)).float()
        return cls(levels, torch.from_numpy(coefficients).float(), rng.uniform(0.6, 1.8))

    def __call__(self, intensity: Tensor, tissue: Tensor) -> Tensor:
        """Not yet scaled to 0..1."""
        rows = self.coefficients @ _powers(tissue.flatten() - 0.5)
        total = (rows * _powers(intensity.flatten() - 0.5)).sum(0).view_as(intensity)
        return total.clamp_(min=0).pow_(self.gamma).mul_(intensity > _EMPTY_BELOW)


def blur_twice(volume: Tensor) -> Tensor:
    """Two passes of [1, 2, 1] / 4 along each axis of (Z, Y, X), with the edges repeated."""
    for axis in (0, 1, 2) * 2:
        side = volume.shape[axis]
        padded = torch.cat([volume.narrow(axis, 0, 1), volume, volume.narrow(axis, side - 1, 1)], axis)
        volume = (padded.narrow(axis, 0, side) + padded.narrow(axis, 2, side)).add_(volume, alpha=2).mul_(0.25)
    return volume


def _powers(values: Tensor) -> Tensor:
    powers = values.new_ones(7, len(values))
    for power in range(1, 7):
        torch.mul(powers[power - 1], values, out=powers[power])
    return powers
