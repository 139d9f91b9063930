"""Cleaning a prediction with connected components."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from data.volume.geometry import Vector
from data.volume.resampling import bounding_box

_OPENING_SIDE = 96  # finer masks are thinned to about this many voxels a side for the distance transforms


def clean_mask(foreground: NDArray[np.float32], sigma: Vector, spacing: Vector, opening: float) -> NDArray[np.float32]:
    """UNet Studio's mask from the foreground probability: one solid piece with a soft edge.

    `sigma` is one model voxel in voxels of the array, the width of two [1, 2, 1] / 4 blurs on the model grid.
    """
    mask = _largest_piece(ndimage.gaussian_filter(foreground, sigma, truncate=2) > 0.5)
    box = bounding_box(mask)
    mask[box] = ndimage.binary_fill_holes(mask[box])
    if opening and mask.any():
        mask[box] = ndimage.binary_fill_holes(_largest_piece(mask[box] & _near_core(mask[box], spacing, opening)))
    return ndimage.gaussian_filter(mask.astype(np.float32), sigma / np.sqrt(2), truncate=2)


def keep_largest_piece(classes: NDArray[Any], index: int) -> None:
    """The class's other pieces become background."""
    members = classes == index
    classes[members & ~_largest_piece(members)] = 0


def _near_core(mask: NDArray[np.bool_], spacing: Vector, opening: float) -> NDArray[np.bool_]:
    """Where the largest piece of the eroded mask reaches when grown back, and half as far again to keep its corners."""
    stride = np.maximum(1, (mask.shape * spacing).max() / _OPENING_SIDE // spacing).astype(int)
    coarse = np.pad(mask[:: stride[0], :: stride[1], :: stride[2]], 1)
    depth = ndimage.distance_transform_edt(coarse, spacing * stride)
    radius = opening * depth.max()
    near = ndimage.distance_transform_edt(~_largest_piece(depth > radius), spacing * stride) <= 1.5 * radius
    return near[np.ix_(*(np.arange(side) // step + 1 for side, step in zip(mask.shape, stride, strict=True)))]


def _largest_piece(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    pieces, count = ndimage.label(mask)
    return pieces == np.bincount(pieces[mask]).argmax() if count > 1 else mask
