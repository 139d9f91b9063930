"""What the solid under a surveyed surface hides from cameras above it.

An aerial cloud has roofs but few walls, and is often sparser than the photos, so points behind a house show through
it. Whatever lies under a place's lowest point is taken as solid: that closes the walls, and leaves the air under wires,
crowns and bridges open wherever the ground there was measured.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from data.fusion.cameras import Camera, Floats

_MAX_CELLS = 2**24
_MAX_SAMPLES = 2**22  # of one camera's polar grid
_HOLE_SHARE = 0.02
_CHUNK = 2**20


def looks_down(cameras: Sequence[Camera]) -> bool:
    """Whether the cameras look at least 15° below the horizon, with z up: an aerial survey."""
    return bool(np.mean([camera.rotation[2, 2] < -0.26 for camera in cameras]) >= 0.9)


class SolidGround:
    """The lowest point of each cell, in the finest grid that the cloud fills."""

    def __init__(self, xyz: Floats) -> None:
        # Far outliers must not make the cells coarse.
        low, high = np.quantile(xyz[:: len(xyz) // 100_000 + 1, :2], [0.002, 0.998], axis=0)
        self._corner = np.maximum(low - 0.1 * (high - low), xyz[:, :2].min(0))
        self._size = np.minimum(high + 0.1 * (high - low), xyz[:, :2].max(0)) - self._corner
        self._base = float(xyz[0, 2])  # heights are float32, so they are kept small
        area = max(float(self._size.prod()), float(self._size.max()) ** 2 / 1000, 1e-12)
        finest = math.sqrt(max(area / _MAX_CELLS, area / len(xyz) / 100))
        self.cell = max(4 * math.sqrt(area / len(xyz)), finest)
        lowest = self._lowest(xyz, self.cell)
        for factor in (0.7, 0.7**0.25):
            while factor * self.cell > finest and _is_filled(finer := self._lowest(xyz, factor * self.cell)):
                self.cell, lowest = factor * self.cell, finer
        empty = np.isinf(lowest)
        around = ndimage.minimum_filter(lowest, 3)
        lowest = np.where(empty & _closed(~empty), around, lowest)
        lowest[np.isinf(lowest)] = -np.inf
        # A cell above all of its neighbours may hold a wire or a bird, and no ground only by chance.
        ring = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], bool)
        lowest = np.minimum(lowest, ndimage.maximum_filter(lowest, footprint=ring))
        self._grain = self.cell
        if len(xyz) > 2 * (~empty).sum() and 9 * lowest.size <= _MAX_CELLS:
            self._grain, lowest = self.cell / 3, self._with_edges(xyz, lowest)
        self._heights = np.pad(lowest, 1, constant_values=-np.inf)

    def _with_edges(self, xyz: Floats, coarse: NDArray[np.float32]) -> NDArray[np.float32]:
        """In cells of a third the size. A cell at a roof's edge holds ground too, so the solid ends short of that
        edge: each ninth rises to the lowest point in it, or else around it, as far as a solid cell beside it does.
        """
        fine = self._lowest(xyz, self.cell / 3)
        fine = np.where(np.isinf(fine), ndimage.minimum_filter(fine, 3), fine)
        rows, columns = (((np.arange(fine.shape[axis]) + 1) // 3).clip(max=coarse.shape[axis] - 1) for axis in (0, 1))
        solid, beside = (grid[np.ix_(rows, columns)] for grid in (coarse, ndimage.maximum_filter(coarse, 3)))
        return np.where(np.isinf(fine), solid, np.maximum(solid, np.minimum(fine, beside)))

    def _cells(self, x: Floats, y: Floats, cell: float, shape: Sequence[int]) -> NDArray[np.intp]:
        """Flat indices into a grid of `shape` whose border takes everything outside."""
        i, j = (
            np.clip((values - corner) / cell + 1.5, 0, side - 1).astype(np.intp)
            for values, corner, side in zip((x, y), self._corner, shape, strict=True)
        )
        return i * shape[1] + j

    def _lowest(self, xyz: Floats, cell: float) -> NDArray[np.float32]:
        lowest = np.full((self._size / cell + 3.5).astype(int), np.inf, np.float32)
        for start in range(0, len(xyz), _CHUNK):
            x, y, z = xyz[start : start + _CHUNK].T
            np.minimum.at(lowest.ravel(), self._cells(x, y, cell, lowest.shape), (z - self._base).astype(np.float32))
        return lowest[1:-1, 1:-1]

    def heights(self, x: Floats, y: Floats) -> Floats:
        """Minus infinity where nothing was measured."""
        return self._heights.take(self._cells(x, y, self._grain, self._heights.shape)) + np.float64(self._base)

    def hides(self, centre: Floats, xyz: Floats, tolerance: float) -> NDArray[np.bool_]:
        """For each point, whether its ray to `centre` passes over `tolerance`, and over a cell, under the surface.

        The surface is sampled in polar cells around the camera. Along each bearing, the steepest sight line to the
        surface so far is the horizon that a farther point must clear.
        """
        tolerance = max(tolerance, self._grain)  # a slope is a staircase of cells
        x, y, z = (xyz - centre).T
        reach = np.hypot(x, y)
        heading = math.atan2(y.sum(), x.sum())
        bearing = (np.arctan2(y, x) - heading + math.pi) % (2 * math.pi) - math.pi
        first, fan = bearing.min(), np.ptp(bearing)
        beyond_the_grid = float(np.linalg.norm(centre[:2] - self._corner) + np.linalg.norm(self._size))
        far = min(reach.max(), beyond_the_grid) + self.cell
        step = max(min(self.cell / 2, 0.7 * self._grain), far * math.sqrt(fan / _MAX_SAMPLES), far / 2**16)
        radii = step * np.arange(1, far / step + 1)
        angles = heading + first + step / far * np.arange(round(fan * far / step) + 1)[:, None]
        surface = self.heights(centre[0] + radii * np.cos(angles), centre[1] + radii * np.sin(angles))
        horizon = np.maximum.accumulate((surface - tolerance - centre[2]) / radii, axis=1)
        before = np.floor((reach - self._grain / 2) / step).astype(np.intp) - 1  # a point's own cell does not hide it
        limit = horizon[np.rint((bearing - first) * far / step).astype(np.intp), before.clip(0, len(radii) - 1)]
        return (before >= 0) & (z < limit * np.maximum(reach, step))


def _closed(filled: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return ndimage.minimum_filter(ndimage.maximum_filter(filled, 3), 3)


def _is_filled(lowest: NDArray[np.float32]) -> bool:
    filled = np.isfinite(lowest)
    return bool(filled.sum() >= (1 - _HOLE_SHARE) * _closed(filled).sum())
