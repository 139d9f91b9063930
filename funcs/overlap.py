"""Dice and the 95th-percentile Hausdorff distance between label maps, in 2D or 3D."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, spatial


def dice_scores(truth: NDArray[Any], prediction: NDArray[Any], ids: Sequence[int]) -> NDArray[np.float64]:
    """Dice for each label id; NaN where neither map has it."""
    scores = np.full(len(ids), np.nan)
    for index, label in enumerate(ids):
        first, second = truth == label, prediction == label
        if total := np.count_nonzero(first) + np.count_nonzero(second):
            scores[index] = 2 * np.count_nonzero(first & second) / total
    return scores


def hd95_scores(
    truth: NDArray[Any], prediction: NDArray[Any], ids: Sequence[int], spacing: Iterable[float] | None = None
) -> NDArray[np.float64]:
    """HD95 for each label id, in the unit of `spacing` (voxels without it); NaN where either map lacks the label.

    It is the larger of the two directed 95th percentiles of the distances between surface voxels, as in MONAI.
    """
    scale = np.ones(truth.ndim) if spacing is None else np.array(list(spacing))
    scores = np.full(len(ids), np.nan)
    for index, label in enumerate(ids):
        first, second = _surface_points(truth == label) * scale, _surface_points(prediction == label) * scale
        if len(first) and len(second):
            directed = [spatial.KDTree(to).query(start)[0] for start, to in ((first, second), (second, first))]
            scores[index] = max(np.percentile(distances, 95) for distances in directed)
    return scores


def _surface_points(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """(N, D) indices of the mask's voxels that have a face on the outside."""
    boxes = ndimage.find_objects(mask.view(np.uint8))
    if not boxes:
        return np.empty((0, mask.ndim), dtype=np.int64)
    inside = mask[boxes[0]]
    return np.argwhere(inside & ~ndimage.binary_erosion(inside)) + [side.start for side in boxes[0]]
