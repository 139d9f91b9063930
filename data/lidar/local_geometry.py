"""What a point's close surroundings look like, in numbers that a short training would not find by itself."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

GEOMETRY_CHANNELS = 11
_FINE = 0.05  # metres; heights are resolved linearly below about this, and logarithmically above


def local_geometry(
    xyz: NDArray[np.float32], size: float, coords: NDArray[np.int64], voxels: NDArray[np.int64]
) -> list[NDArray[Any]]:
    """Columns (N,) of the order of 1. `coords` (M, 4) are the sorted voxels of side `size`, and `voxels` each point's.

    Height on two scales; position in the voxel (3); height above the lowest and below the highest point of its column;
    and for the plane through a block of 2×2×2 voxels its roughness, its level, the point's distance and its support.
    """
    z = xyz[:, 2]
    columns = (np.diff(coords[:, 1:3], axis=0, prepend=-1).any(axis=1).cumsum() - 1)[voxels]
    lowest, highest = np.full((2, len(coords)), [[np.inf], [-np.inf]], np.float32)
    np.minimum.at(lowest, columns, z)
    np.maximum.at(highest, columns, z)
    heights = [np.arcsinh(height / _FINE) / 3 for height in (z, z - lowest[columns], highest[columns] - z)]
    blocks = np.unique((coords[:, 1:] >> 1) @ np.array([2**40, 2**20, 1]), return_inverse=True)[1][voxels]
    within = 2 * (xyz / size - np.rint(xyz / size))
    return [*heights, np.tanh(z / (4 * _FINE)), *within.T, *_planes(xyz, blocks)]


def _planes(xyz: NDArray[np.float32], blocks: NDArray[np.int64]) -> list[NDArray[Any]]:
    counts = np.bincount(blocks)
    offsets = [axis - (np.bincount(blocks, axis) / counts)[blocks] for axis in xyz.T]
    covariances = np.zeros((len(counts), 3, 3))
    for row, column in zip(*np.tril_indices(3), strict=True):
        covariances[:, row, column] = np.bincount(blocks, offsets[row] * offsets[column]) / counts
    fitted = counts > 3  # any three points lie in a plane
    variances, normals = np.zeros(len(counts)), np.zeros((len(counts), 3))
    eigenvalues, axes = np.linalg.eigh(covariances[fitted])
    variances[fitted], normals[fitted] = eigenvalues[:, 0].clip(min=0), axes[:, :, 0]
    distances = np.abs(sum(offset * normal[blocks] for offset, normal in zip(offsets, normals.T, strict=True)))
    per_block = (np.arcsinh(2 * np.sqrt(variances) / _FINE), np.abs(normals[:, 2]), 1 / np.sqrt(counts))
    return [*(values[blocks] for values in per_block), np.arcsinh(distances / _FINE)]
