"""Smoothing over uneven times, with gaps: a penalty on acceleration (Whittaker, 1923), reweighted against outliers."""

import numpy as np
import roma
import torch
from scipy.linalg import solveh_banded

from models.mesh.clip_fit import acceleration_bands
from models.mesh.fit import Placed

DEPTH_SLOWING = 4  # distance is read from size alone, so it is far noisier than the rest


def smooth(
    times: np.ndarray, values: np.ndarray, weights: np.ndarray, hertz: float, outlier: float | np.ndarray = np.inf
) -> np.ndarray:
    """`values` (T, D) with movement at `hertz` halved and slower movement kept. Rows of weight 0 are interpolated.

    A row that lies `outlier` away from the curve counts half.
    """
    if len(times) < 3 or not weights.any() or not hertz:
        return values
    bands = acceleration_bands(times, hertz)
    trust = base = weights / np.median(weights[weights > 0])
    mean = np.average(values, axis=0, weights=base)
    for _ in range(3 if np.isfinite(outlier).all() else 1):
        system = np.vstack([bands[0] + trust + 1e-9, bands[1:]])
        curve = mean + solveh_banded(system, trust[:, None] * (values - mean), lower=True)
        trust = base / (1 + np.square(values - curve).sum(1) / np.square(outlier))
    return curve


def smooth_motion(
    times: np.ndarray, cameras: np.ndarray, seen: np.ndarray, bodies: Placed, weights: np.ndarray, hertz: float
) -> Placed:
    """One body for each of `times`, from those at the rows `seen`. They all get the median shape.

    `cameras` (T, 3, 3) turn each frame's axes to steady ones, so that the camera's shake is not smoothed away.
    """

    def along(values: np.ndarray, rate: float, outlier: float = np.inf) -> np.ndarray:
        filled = np.stack([np.interp(times, times[seen], column) for column in values.T], 1)
        trust = np.full(len(times), 1e-3)  # a weak pull to the straight line keeps a long gap from overshooting
        trust[seen] = weights.clip(0.02)
        return smooth(times, filled, trust, rate, outlier)

    matrices = bodies.rotations.double().numpy()
    matrices[:, 0] = cameras[seen] @ matrices[:, 0]
    curves = np.stack([along(bone.reshape(-1, 9), hertz, outlier=0.6) for bone in matrices.swapaxes(0, 1)], 1)
    curves = curves.reshape(len(times), -1, 3, 3)
    curves[:, 0] = cameras.mT @ curves[:, 0]
    # The direction of the root is seen sharply and its distance is not, so they are smoothed apart.
    places = (cameras[seen] @ bodies.translations.double().numpy()[..., None])[..., 0]
    distances = np.linalg.norm(places, axis=1, keepdims=True).clip(1e-3)
    places = along(places / distances, hertz) * np.exp(along(np.log(distances), hertz / DEPTH_SLOWING, outlier=0.1))
    return Placed(
        roma.special_procrustes(torch.from_numpy(curves)).float(),
        bodies.shapes.median(0).values.expand(len(times), -1),
        torch.from_numpy(places[:, None] @ cameras)[:, 0].float(),
    )
