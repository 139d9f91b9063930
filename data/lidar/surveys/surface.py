"""A smooth height surface through scattered points, built a block at a time so that any extent fits in memory."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Floats = NDArray[np.float64]

BLOCK_CELLS = 384
MARGIN_CELLS = 128  # how far a block looks past its edges
_LEVELS = 7  # the coarsest grid's spacing is 2**6 cells
_PRIOR_WEIGHT = 0.02  # a node that its points barely touch stays near what the coarser grid said


def cell_keys(xy: NDArray[Any], cell: float) -> NDArray[np.int64]:
    """One number for each square of side `cell`. Keys sort by x, then y."""
    return (np.floor(xy[:, 0] / cell).astype(np.int64) << 32) + np.floor(xy[:, 1] / cell).astype(np.int64)


def by_block(xy: NDArray[Any], cell: float) -> Iterator[tuple[tuple[int, int], NDArray[np.int64]]]:
    """Each occupied block's index, and the rows that lie in it."""
    side = BLOCK_CELLS * cell
    keys = cell_keys(xy, side)
    order = np.argsort(keys, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(xy) else ():
        east, north = np.floor(xy[rows[0], :2] / side).astype(int).tolist()
        yield (east, north), rows


def near_block(points: Floats, block: tuple[int, int], cell: float) -> NDArray[np.int64]:
    """The rows in the block or its margin. `points` are sorted by x."""
    low = (np.array(block) * BLOCK_CELLS - MARGIN_CELLS) * cell
    high = low + (BLOCK_CELLS + 2 * MARGIN_CELLS) * cell
    first, last = np.searchsorted(points[:, 0], [low[0], high[0]])
    return first + np.flatnonzero((points[first:last, 1] >= low[1]) & (points[first:last, 1] < high[1]))


def sample(grid: Floats, where: Floats) -> Floats:
    """Bilinear, at (N, 2) positions in units of the grid's spacing. Past its edges the grid is level."""
    return ndimage.map_coordinates(grid, where.T, order=1, mode="nearest")


class Surface:
    """Through (N, 3) points, N > 0, with detail down to `cell`. It bridges gaps smoothly and reproduces a plane.

    Each grid fits what the coarser ones left over, as in Lee, Wolberg and Shin's multilevel B-splines (1997).
    """

    def __init__(self, points: Floats, cell: float) -> None:
        self.points = np.asfortranarray(points[np.argsort(points[:, 0], kind="stable")])
        self.cell = cell
        self._block = lru_cache(maxsize=16)(self._fit_block)

    def at(self, xy: NDArray[Any]) -> Floats:
        heights = np.empty(len(xy))
        for block, rows in by_block(xy, self.cell):
            origin, grid = self._block(block)
            heights[rows] = sample(grid, xy[rows, :2] / self.cell - origin)
        return heights

    def _fit_block(self, block: tuple[int, int]) -> tuple[Floats, Floats]:
        """The grid's origin, in cells, and its heights."""
        rows = near_block(self.points, block, self.cell)
        if not len(rows):
            centre = (np.array(block) + 0.5) * BLOCK_CELLS * self.cell
            return np.zeros(2), self.points[np.abs(self.points[:, :2] - centre).sum(axis=1).argmin(), 2].reshape(1, 1)
        where, z = self.points[rows, :2] / self.cell, self.points[rows, 2]
        spacing = 2 ** (_LEVELS - 1)
        origin = np.floor(where.min(axis=0)) - spacing // 2
        where -= origin
        nodes = np.indices(np.ceil(where.max(axis=0) / spacing + 1.5).astype(int)) * spacing
        centred = where - where.mean(axis=0)
        # The ridge term keeps the plane level across points that lie in a line.
        slope = np.linalg.solve(centred.T @ centred + np.eye(2), centred.T @ (z - z.mean()))
        grid = z.mean() + (np.moveaxis(nodes, 0, -1) - where.mean(axis=0)) @ slope
        for level in reversed(range(_LEVELS)):
            grid = _corrected(grid, where / 2**level, z)
            grid = _doubled(_doubled(grid).T).T if level else grid
        return origin, grid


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
