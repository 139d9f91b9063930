"""The six cues to a view's quality. Their choice is DeepChoice's; the formulas are ours."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from data.fusion.cameras import Floats

_WINDOW = 7
_MARGIN = _WINDOW // 2 + 1  # the window, plus the 3×3 filters under it
_PATCH = 256  # pixels; patches stay in the cache, and those without points are skipped


def surface_normals(tree: KDTree, xyz: Floats, neighbours: int) -> Floats:
    """(N, 3) unit vectors of either sign: the axis of least variance of each point's nearest neighbours."""
    normals = np.empty_like(xyz)
    for start in range(0, len(xyz), 32768):
        points = xyz[start : start + 32768]
        _, rows = tree.query(points, min(neighbours, tree.n))
        around = tree.data.take(rows.reshape(len(points), -1), axis=0) - points[:, None]
        around -= around.mean(axis=1, keepdims=True)
        normals[start : start + len(points)] = np.linalg.eigh(around.mT @ around).eigenvectors[:, :, 0]
    return normals


def geometry_cues(xyz: Floats, normals: Floats, centre: Floats, metres_per_unit: float = 1.0) -> Floats:
    """(N, 2): the angle between ray and normal in radians, and the log of the distance."""
    rays = xyz - centre
    distances = np.sqrt(np.einsum("ni,ni->n", rays, rays))
    cosines = np.abs(np.einsum("ni,ni->n", rays, normals)) / distances
    return np.column_stack([np.arccos(np.minimum(cosines, 1)), np.log(distances * metres_per_unit)])


def image_cues(photo: NDArray[np.uint8], rows: NDArray[np.intp], columns: NDArray[np.intp]) -> NDArray[np.float32]:
    """(N, 4): contrast, sharpness, signal-to-noise ratio and saturation around pixels of an (H, W, 3) photo."""
    cues = np.empty((len(rows), 4), np.float32)
    across = photo.shape[1] // _PATCH + 1
    patches = rows // _PATCH * across + columns // _PATCH
    order = np.argsort(patches)
    numbers, starts = np.unique(patches[order], return_index=True)
    for number, members in zip(numbers, np.split(order, starts[1:]), strict=False):
        top, left = (index * _PATCH for index in divmod(number, across))
        first_row, first_column = max(top - _MARGIN, 0), max(left - _MARGIN, 0)
        patch = photo[first_row : top + _PATCH + _MARGIN, first_column : left + _PATCH + _MARGIN]
        cues[members] = _patch_cues(patch, rows[members] - first_row, columns[members] - first_column)
    return cues


def _patch_cues(patch: NDArray[np.uint8], rows: NDArray[np.intp], columns: NDArray[np.intp]) -> Floats:
    def mean(values: Floats) -> Floats:
        return ndimage.uniform_filter(values, _WINDOW)[rows, columns]

    def variance(values: Floats) -> Floats:
        return np.maximum(mean(values * values) - mean(values) ** 2, 0)

    red, green, blue = (patch[..., channel] / 255 for channel in range(3))
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    noise = np.sqrt(variance(luma - ndimage.uniform_filter(luma, 3)))
    return np.column_stack(
        [
            np.sqrt(variance(luma)),
            np.log(variance(ndimage.laplace(luma)) + 1e-8),
            20 * np.log10((mean(luma) + 1e-4) / (noise + 1e-4)),
            mean((brightest - darkest) / (brightest + 1e-6)),
        ]
    )
