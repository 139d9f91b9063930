"""How well a coarse scan shows a pattern: their weighted, normalised cross-correlation at the best place and pose.

Places are searched all at once (Padfield, "Masked object registration in the Fourier domain", 2012), and the best is
refined by inverse compositional steps (Baker and Matthews, "Lucas-Kanade 20 years on", 2004). A scan is
(channels, Z, Y, X). A pattern has the same channels, and then a weight for each cell.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.affines import from_matvec
from numpy.typing import NDArray
from scipy import fft, ndimage

Array = NDArray[Any]

_LEAST_OVERLAP = 0.7  # of the most that scan and pattern can have
_FAINT = 0.15  # of the strongest local contrast: what is much fainter counts for little
_STEPS = 12
_MOST_STRETCH = 1.3  # people differ by less


@dataclass(frozen=True)
class Match:
    score: float  # -1 to 1
    to_scan: Array  # (4, 4): from a cell of the pattern to the scan's


def detail(image: Array) -> Array:
    """The local contrast, which brightness, shading and the grey scale's slope hardly change."""

    def blurred(values: Array, sigma: float) -> Array:
        return ndimage.gaussian_filter(values, [0, sigma, sigma, sigma])

    band = blurred(image, 0.5) - blurred(image, 1.6)
    strength = np.sqrt(blurred(band**2, 1.6))
    return band / (strength + _FAINT * strength.max((1, 2, 3), keepdims=True) + 1e-6)


def best_place(scan: Array, pattern: Array, turn: Array | None = None) -> Match:
    """Of the pattern as it is, or turned by this rotation matrix."""
    to_turned = np.eye(4)
    if turn is not None:
        centre = (np.array(pattern.shape[1:]) - 1) / 2
        to_turned = from_matvec(turn, centre - turn @ centre)
        pattern = sampled(pattern, np.linalg.inv(to_turned), pattern.shape[1:])[:-1]
    *channels, weights = pattern
    # Places where less than half of the shorter side overlaps are left out, so the transform may wrap around there.
    first = np.minimum(scan.shape[1:], weights.shape) // 2
    stop = np.add(scan.shape[1:], weights.shape) - 1 - first
    padded = [fft.next_fast_len(int(side), True) for side in np.max([stop, scan.shape[1:], weights.shape], axis=0)]
    ours = fft.rfftn(np.stack([*scan, np.square(scan).sum(0), np.ones_like(scan[0])]), padded, (1, 2, 3))
    weighted = np.stack([*channels, np.ones_like(weights), np.square(channels).sum(0)]) * weights
    theirs = fft.rfftn(weighted[:, ::-1, ::-1, ::-1], padded, (1, 2, 3))
    spectra = np.stack([(ours[:-2] * theirs[:-2]).sum(0), *(ours[-2:] * theirs[-2:]), ours[-1] * theirs[-2]])
    product, own, other, overlap = fft.irfftn(spectra, padded, (1, 2, 3))[:, *map(slice, first, stop)]
    scores = np.where(overlap >= _LEAST_OVERLAP * overlap.max(), _ratio(product, own, other, overlap.max()), -1)
    shift = first + np.unravel_index(scores.argmax(), scores.shape) + 1 - weights.shape
    return Match(float(scores.max()), from_matvec(np.eye(3), shift) @ to_turned)


def refined(scan: Array, pattern: Array, best: Match) -> Match:
    """The best affine map near this one."""
    expected, weights, shape = pattern[:-1], pattern[-1], np.array(pattern.shape[1:])
    centring = from_matvec(np.eye(3), -(shape - 1) / 2)
    points = (centring @ np.indices((*weights.shape, 2))[..., 1].reshape(4, -1)).astype(np.float32)  # homogeneous
    slopes = np.stack([ndimage.correlate1d(expected, [-0.5, 0, 0.5], axis) for axis in (1, 2, 3)])
    jacobian = (slopes.reshape(3, 1, len(expected), -1) * points[:, None]).reshape(12, -1)
    to_scan, overlap = best.to_scan, None
    for _ in range(_STEPS):
        *seen, is_covered = sampled(scan, to_scan, weights.shape)
        counted = weights * is_covered
        overlap = overlap or counted.sum()
        stretches = np.linalg.svd(to_scan[:3, :3], compute_uv=False)
        if counted.sum() < 0.85 * overlap or np.abs(np.log(stretches)).max() > np.log(_MOST_STRETCH):
            break
        product, own, other = (
            float((counted * a * b).sum()) for a, b in ((seen, expected), (seen, seen), (expected,) * 2)
        )
        if (score := float(_ratio(product, own, other, overlap))) > best.score:
            best = Match(score, to_scan)
        if product <= 0:
            break
        weighted = jacobian * np.tile(counted.ravel(), len(expected))
        errors = np.ravel(seen) * np.float32(other / product) - expected.ravel()
        step = np.linalg.lstsq(weighted @ jacobian.T, weighted @ errors, 1e-6)[0].reshape(3, 4)
        to_scan = to_scan @ np.linalg.pinv(np.eye(4) + np.vstack([step, np.zeros(4)]) @ centring)
    return best


def sampled(image: Array, to_image: Array, shape: Sequence[int]) -> Array:
    """The channels on another grid, 0 beyond the image, and then the share of each cell that the image covers."""
    layers, matrix = [*image, np.ones_like(image[0])], to_image[:3]
    return np.stack([ndimage.affine_transform(one, matrix, 0, shape, order=1, mode="grid-constant") for one in layers])


def _ratio(product: Any, own: Any, other: Any, overlap: float) -> Any:
    """A nearly blank part of the scan matches nothing."""
    return product / (np.sqrt(np.maximum(own, 0.01 * overlap) * np.maximum(other, 0)) + 1e-6)
