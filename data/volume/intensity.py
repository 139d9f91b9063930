"""Intensity normalisation, the same in training and inference.

It has two stages with augmentation between them: `to_unit_range` brings a channel to 0..1 with empty space at 0, and a
`Standardisation` then shifts and scales it for the network.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

Method = Literal["zscore", "zscore_nonzero", "ct", "otsu", "otsu_zscore_nonzero", "max", "min_max", "rgb", "as_is"]
Range = tuple[float, float]

_SPIKE_JUMP = 3  # the largest jump among the brightest voxels of 232 hippocampus scans is 1.7
_SPIKE_SHARE = 5e-4  # of the voxels: more than that are a structure
_SPIKE_VOXELS = 32  # in a small scan too, up to a hundredth of it


@dataclass(frozen=True)
class Normalisation:
    """Of one channel. The numbers are for `ct`: the window, mean and deviation of the dataset's foreground."""

    method: Method
    low: float = 0.0
    high: float = 1.0
    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def fit(cls, method: Method, foreground: NDArray[np.float32]) -> "Normalisation":
        if method != "ct":
            return cls(method)
        low, high = (float(value) for value in np.percentile(foreground, [0.5, 99.5]))
        return cls(method, low, max(high, low + 1e-6), float(foreground.mean()), float(foreground.std()) or 1.0)

    @property
    def is_relative(self) -> bool:
        """Whether each scan's own values set its scale."""
        return self.method not in ("ct", "rgb", "as_is")

    def to_unit_range(self, channel: NDArray[np.float32]) -> NDArray[np.float32]:
        if self.method == "ct":
            unit = (channel - np.float32(self.low)) / np.float32(self.high - self.low)
        elif self.method == "rgb":
            unit = channel / np.float32(255)
        elif self.method in ("min_max", "as_is"):
            unit = (channel - channel.min()) / (np.ptp(channel) or 1)
        elif self.method.startswith("otsu"):
            unit = _otsu_scaled(channel)
        else:
            # A z-score has no use for the zero level, so negative values are kept there by a shift.
            low = min(channel.min(), 0) if self.method == "zscore" else 0
            unit = (channel - low) / (max(channel.max() - low, 0) or 1)
        return np.clip(unit, 0, 1, out=unit)

    def moments(self, unit: NDArray[np.float32], extremes: Range) -> tuple[float, float]:
        """The mean and deviation to standardise a channel by, once it is in 0..1. `extremes` are from before."""
        if self.method == "as_is":
            span = extremes[1] - extremes[0] or 1
            return -extremes[0] / span, 1 / span
        if self.method == "ct":
            return (self.mean - self.low) / (self.high - self.low), self.std / (self.high - self.low)
        values = unit[unit > 0] if self.method.endswith("nonzero") else unit
        if "zscore" not in self.method or not values.size:
            return 0.0, 1.0
        std, mean = torch.std_mean(torch.from_numpy(values), correction=0)
        return float(mean), float(std) or 1.0


@dataclass(frozen=True)
class Standardisation:
    """Of one scan; each field is (channels, 1, 1, 1)."""

    mean: Tensor
    std: Tensor
    keep_zeros: Tensor

    @classmethod
    def of(cls, rules: list[Normalisation], unit: NDArray[np.float32], extremes: Sequence[Range]) -> "Standardisation":
        channels = zip(rules, unit, extremes, strict=True)
        rows = [(*rule.moments(channel, ends), rule.method.endswith("nonzero")) for rule, channel, ends in channels]
        mean, std, keep_zeros = torch.tensor(rows, dtype=torch.float32).T[..., None, None, None]
        return cls(mean, std, keep_zeros.bool())

    def __call__(self, unit: Tensor) -> Tensor:
        standard = (unit - self.mean) / self.std
        return standard.masked_fill_(self.keep_zeros & (unit == 0), 0) if self.keep_zeros.any() else standard


def spike_limits(channel: NDArray[np.float32]) -> tuple[float, float]:
    """The range of a channel without its spikes: a few voxels that a wide gap parts from all other values.

    A percentile would also cut a vessel or a hot lesion. Those fade into their surroundings, and so leave no gap.
    """
    values = channel.ravel()
    few = min(max(_SPIKE_VOXELS, int(_SPIKE_SHARE * values.size)), values.size // 100)
    sample = values[:: 1 + 2 * (values.size // 2**21)]
    rank = few * sample.size // values.size
    low, high = np.partition(sample, [rank, -1 - rank])[[rank, -1 - rank]].tolist()

    def limit(tail: NDArray[np.float32], start: float, base: float) -> float:
        ladder = np.r_[start, tail[np.argsort(np.abs(tail - base))]]
        jumps = np.flatnonzero(np.abs(ladder[1:] - base) > _SPIKE_JUMP * np.abs(ladder[:-1] - base))
        return float(ladder[jumps[0] if jumps.size and low < high else -1])

    return limit(values[values < low], low, high), limit(values[values > high], high, low)


def remove_shading(unit: Tensor, sigma: NDArray[np.float64]) -> Tensor:
    """Divide a (Z, Y, X) channel by the local level of its bright tissue, which evens out an MR coil's shading.

    The level is a Gaussian mean, `sigma` voxels wide, in which brighter voxels count more, so that it depends less on
    the mix of tissues. Far from any tissue it returns to the global level.
    """
    cell = np.clip(sigma / 1.5, 1, unit.shape).astype(int)
    weights = (unit > otsu_threshold(unit.numpy())) * unit.square()
    if not weights.any():
        return unit
    coarse = functional.avg_pool3d(torch.stack([weights * unit, weights]), cell.tolist(), ceil_mode=True).numpy()
    total, weight = (ndimage.gaussian_filter(part, sigma / cell, mode="constant") for part in coarse)
    level, prior = total.sum() / weight.sum(), 0.01 * weight.max()
    shading = torch.from_numpy((total / level + prior) / (weight + prior))
    return (unit / functional.interpolate(shading[None, None], unit.shape, mode="trilinear")[0, 0]).clamp_(max=1)


def otsu_threshold(values: NDArray[Any]) -> float:
    """Otsu's threshold over 256 bins. The first bin is ignored, so that empty space does not count as a class."""
    counts, edges = np.histogram(values, 256)
    counts[0] = 0
    below, moment = counts.cumsum().astype(np.float64), (counts * np.arange(256.0)).cumsum()
    spread = (moment[-1] * below - moment * below[-1]) ** 2 / np.maximum(below * (below[-1] - below), 1)
    return float(edges[spread.argmax() + 1])


def _otsu_scaled(channel: NDArray[np.float32]) -> NDArray[np.float32]:
    """UNet Studio's scaling: the median of the bright voxels becomes 0.5, and a noisy background is cut away."""
    bright = channel[channel > otsu_threshold(channel)]
    level = float(np.median(bright)) if bright.size else 0.0
    scaled = channel * np.float32(0.5 / level if level > 0 else 0)
    if np.count_nonzero(scaled > 0) > scaled.size / 2:
        scaled -= np.float32(0.1)
    return scaled
