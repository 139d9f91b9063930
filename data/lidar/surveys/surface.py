"""Smooth height surfaces through scattered points.

Each grid fits what the coarser ones left over, as in Lee, Wolberg and Shin's multilevel B-splines (1997). Nodes lie at
whole multiples of their spacing, so a place gets the same fit whichever points lie far from it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from data.lidar.surveys.tiles import cell_keys

Floats = NDArray[np.float64]

_LEVELS = 7  # the coarsest grid's spacing is 2**6 cells
_PRIOR_WEIGHT = 0.02  # a node that its points barely touch stays near what the coarser grid said


def one_per_cell(xyz: Floats, cell: float, quantile: float = 0.0) -> Floats:
    """Each cell's point at this quantile of z."""
    keys = cell_keys(xyz, cell)
    order = np.argsort(xyz[:, 2], kind="stable")
    order = order[np.argsort(keys[order], kind="stable")]
    starts = np.flatnonzero(np.diff(keys[order], prepend=keys[order[:1]] - 1))
    return xyz[order[starts + (np.diff(starts, append=len(order)) * quantile).astype(np.int64)]]


def sample(grid: Floats, where: Floats) -> Floats:
    """Bilinear, at (N, 2) positions in units of the grid's spacing. Past its edges the grid is level."""
    return ndimage.map_coordinates(grid, where.T, order=1, mode="nearest")


class Surface(NamedTuple):
    origin: Floats  # (2,) in cells
    cell: float
    heights: Floats

    @classmethod
    def through(cls, points: Floats, cell: float) -> "Surface":
        """Through (N, 3) points, N > 0, with detail down to `cell`. It bridges gaps smoothly and reproduces a plane."""
        origin, where, nodes = _layout(points, cell, _LEVELS)
        centred, z = where - where.mean(axis=0), points[:, 2]
        # The ridge term keeps the plane level across points that lie in a line.
        slope = np.linalg.solve(centred.T @ centred + np.eye(2), centred.T @ (z - z.mean()))
        return cls(origin, cell, _refined(z.mean() + (nodes - where.mean(axis=0)) @ slope, where, z, _LEVELS))

    @classmethod
    def near(cls, points: Floats, cell: float, levels: int) -> "Surface":
        """Through (N, 3) points where they are, and 0 from some 2**`levels` cells away."""
        if not len(points):
            return cls(np.zeros(2), cell, np.zeros((1, 1)))
        origin, where, nodes = _layout(points, cell, levels)
        return cls(origin, cell, _refined(np.zeros(nodes.shape[:2]), where, points[:, 2], levels))

    def at(self, xy: NDArray[Any]) -> Floats:
        return sample(self.heights, xy[:, :2] / self.cell - self.origin)


def _layout(points: Floats, cell: float, levels: int) -> tuple[Floats, Floats, NDArray[np.int64]]:
    """In cells: the coarsest grid's origin, the points from there, and its nodes (W, H, 2), with one to spare."""
    spacing, where = 2 ** (levels - 1), points[:, :2] / cell
    origin = (np.floor(where.min(axis=0) / spacing) - 1) * spacing
    where -= origin
    return origin, where, np.moveaxis(np.indices((where.max(axis=0) / spacing + 3).astype(int)) * spacing, 0, -1)


def _refined(grid: Floats, where: Floats, z: Floats, levels: int) -> Floats:
    for level in reversed(range(levels)):
        grid = _corrected(grid, where / 2**level, z)
        grid = _doubled(_doubled(grid).T).T if level else grid
    return grid


def _corrected(grid: Floats, where: Floats, z: Floats) -> Floats:
    """Each node moves by the weighted mean of the errors around it, twice."""
    corner = where.astype(np.int64)
    x, y = (where - corner).T
    weights = np.stack([(1 - x) * (1 - y), (1 - x) * y, x * (1 - y), x * y])
    nodes = corner @ np.array([grid.shape[1], 1]) + np.array([[0], [1], [grid.shape[1]], [grid.shape[1] + 1]])
    total = np.bincount(nodes.ravel(), weights.ravel(), grid.size) + _PRIOR_WEIGHT
    flat = grid.flatten()
    for _ in range(2):
        errors = z - (flat[nodes] * weights).sum(axis=0)
        flat += np.bincount(nodes.ravel(), (weights * errors).ravel(), grid.size) / total
    return flat.reshape(grid.shape)


def _doubled(grid: Floats) -> Floats:
    """With a row halfway between each two."""
    finer = np.repeat(grid, 2, axis=0)[:-1]
    finer[1::2] = (grid[:-1] + grid[1:]) / 2
    return finer
