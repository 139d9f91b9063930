"""Smoothing over uneven times, with gaps: a penalty on acceleration (Whittaker, 1923), reweighted against outliers."""

import numpy as np
import roma
import torch
from scipy.linalg import solveh_banded

from models.mesh.fit import Placed
from models.mesh.keypoints import MIRRORED

_LEGS = [13, 14, 15, 16, 17, 18, 19, 20]
DEPTH_SLOWING = 4  # distance is read from size alone, so it is far noisier than the rest
SWAP_COST, LONGEST_LINK = 0.03, 0.15  # in body sizes a frame; in seconds


def smooth(
    times: np.ndarray, values: np.ndarray, weights: np.ndarray, hertz: float, outlier: float | np.ndarray = np.inf
) -> np.ndarray:
    """`values` (T, D) with movement at `hertz` halved and slower movement kept. Rows of weight 0 are interpolated.

    A row that lies `outlier` away from the curve counts half.
    """
    if len(times) < 3 or not weights.any():
        return values
    before, after = np.diff(times)[:-1], np.diff(times)[1:]
    # Each row of `stencil` is the acceleration at one time, from its three values, times the root of its duration.
    stencil = np.stack([1 / before, -1 / before - 1 / after, 1 / after]) * np.sqrt(2 / (before + after))
    bands = np.zeros((3, len(times)))
    for band in range(3):
        for first in range(3 - band):
            bands[band, first : first + len(before)] += stencil[first] * stencil[first + band]
    bands /= (2 * np.pi * hertz) ** 4 * np.median(np.diff(times))

    trust = base = weights / np.median(weights[weights > 0])
    mean = np.average(values, axis=0, weights=base)
    for _ in range(3 if np.isfinite(outlier).all() else 1):
        system = np.vstack([bands[0] + trust + 1e-9, bands[1:]])
        curve = mean + solveh_banded(system, trust[:, None] * (values - mean), lower=True)
        trust = base / (1 + np.square(values - curve).sum(1) / np.square(outlier))
    return curve


def _swaps(times: np.ndarray, plain: np.ndarray, swapped: np.ndarray) -> np.ndarray:
    """(T,) bool: the cheapest choice between two labellings (T, K, 2), by Viterbi's algorithm."""
    linked = np.diff(times) < LONGEST_LINK
    stay, switch = (np.linalg.norm(other[1:] - plain[:-1], axis=-1).mean(1) * linked for other in (plain, swapped))
    own = np.array([0, SWAP_COST * min(1, 10 * np.median(np.diff(times)))])
    costs, origins = own, []
    for same, other in zip(stay, switch, strict=True):
        paths = costs + np.array([[same, other], [other, same]])
        costs = paths.min(1) + own
        origins.append(paths.argmin(1))
    choices = [int(costs.argmin())]
    for origin in reversed(origins):
        choices.append(origin[choices[-1]])
    return np.array(choices[::-1], bool)


def true_sides(times: np.ndarray, pixels: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(T, 23): for each frame, the order of keypoints that undoes a brief mix-up of left and right, or of the legs."""
    order = np.tile(np.arange(pixels.shape[1]), (len(times), 1))
    if len(times) < 3:
        return order
    centred = (pixels - pixels.mean(1, keepdims=True)) / sizes[:, None, None]
    for group in (list(range(pixels.shape[1])), _LEGS):
        points, twins = np.take_along_axis(centred, order[..., None], 1), [MIRRORED[index] for index in group]
        swap = _swaps(times, points[:, group], points[:, twins])
        order[:, group] = np.where(swap[:, None], order[:, twins], order[:, group])
    return order


def smooth_motion(times: np.ndarray, seen: np.ndarray, bodies: Placed, weights: np.ndarray, hertz: float) -> Placed:
    """One body for each of `times`, from those at the rows `seen`. They all get the median shape."""

    def along(values: np.ndarray, rate: float, outlier: float = np.inf) -> np.ndarray:
        filled = np.stack([np.interp(times, times[seen], column) for column in values.T], 1)
        trust = np.full(len(times), 1e-3)  # a weak pull to the straight line keeps a long gap from overshooting
        trust[seen] = weights.clip(0.02)
        return smooth(times, filled, trust, rate, outlier) if rate else filled

    matrices = bodies.rotations.double().flatten(2).numpy()
    curves = np.stack([along(matrices[:, bone], hertz, outlier=0.6) for bone in range(matrices.shape[1])], 1)
    rotations = roma.special_procrustes(torch.from_numpy(curves).unflatten(2, (3, 3))).float()
    # The direction of the root is seen sharply and its distance is not, so they are smoothed apart.
    translations = bodies.translations.double().numpy()
    depths = translations[:, 2:].clip(1e-3)
    rays = along(translations[:, :2] / depths, hertz)
    depths = np.exp(along(np.log(depths), hertz / DEPTH_SLOWING, outlier=0.1))
    shapes = bodies.shapes.median(0).values.expand(len(times), -1)
    return Placed(rotations, shapes, torch.from_numpy(np.hstack([rays * depths, depths])).float())
