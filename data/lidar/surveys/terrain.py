"""The terrain under a survey, in blocks that are fixed to the map, and its points' heights above it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data.lidar.surveys.cells import Cells, accompanied, relief, terrain_cell
from data.lidar.surveys.ground_filter import Ground, Mask, find_ground
from data.lidar.surveys.neighbours import Index, by_block
from data.lidar.surveys.surface import Floats, Surface, one_per_cell
from data.lidar.surveys.tiles import Tiles, square_counts

_SUNK = 0.2  # metres; further below the terrain than the scatter of ground points
_ON_LEVEL = 0.25  # metres
_STEPS = [np.array(step) for step in product((-1, 0, 1), repeat=2)]


class Block(NamedTuple):
    density: float
    surface: Surface  # through the ground's lowest points
    ground: Ground

    @classmethod
    def of(cls, cells: Cells) -> "Block":
        density = float(np.median(square_counts(cells["xyz"][:, :2], cells["points"])))
        ground = find_ground(cells, terrain_cell(density))
        return cls(density, Surface.through(ground.points, terrain_cell(density)), ground._replace(points=np.empty(0)))

    def read(self, grid: NDArray[Any], xy: Floats, step: NDArray[Any] = _STEPS[4]) -> NDArray[Any]:
        """One of `ground`'s grids at these places, or `step` cells from them."""
        where = (np.floor(xy[:, :2] / self.surface.cell) - self.ground.corner + step).astype(np.int64)
        return grid[tuple(where.clip(0, np.array(grid.shape) - 1).T)]

    def heights(self, xyz: Floats) -> Floats:
        """No smooth surface follows a bank or a step closely, so there the cells around decide what lies on it."""
        heights, ground = xyz[:, 2] - self.surface.at(xyz), self.ground
        by_bank, by_step = self.read(ground.banks, xyz), self.read(ground.steps, xyz)
        rows = np.flatnonzero(by_bank | by_step)
        above = xyz[rows, 2] - np.array([self.read(ground.levels, xyz[rows], step) for step in _STEPS])  # (9, n)
        is_ground = by_step[rows] & (np.abs(above) < _ON_LEVEL).any(axis=0)
        if by_bank.any():
            is_sheet = accompanied(xyz, self.density)
            is_sheet[is_sheet] = ~relief(xyz[is_sheet], self.density)[0]
            is_ground |= (by_bank & is_sheet)[rows] & (above > -_ON_LEVEL).any(axis=0) & (above < _ON_LEVEL).any(axis=0)
        heights[rows[is_ground]] = 0
        return heights

    def depths(self, xyz: Floats) -> Floats:
        """A smooth surface passes above the foot of a wall, so depths are taken from its lowest part nearby."""
        around = [self.surface.at(xyz[:, :2] + 2 * self.surface.cell * step) for step in _STEPS]
        return np.minimum(xyz[:, 2] - np.min(around, axis=0), -_SUNK)


@dataclass(frozen=True)
class Terrain:
    block: Callable[[Index], Block]

    def parts(self, xy: NDArray[Any]) -> Iterator[tuple[Block, NDArray[np.int64]]]:
        return ((self.block(index), rows) for index, rows in by_block(xy))

    def at(self, xy: NDArray[Any]) -> Floats:
        heights = np.empty(len(xy))
        for block, rows in self.parts(xy):
            heights[rows] = block.surface.at(xy[rows])
        return heights

    def is_unsettled(self, xy: NDArray[Any]) -> Mask:
        found = np.zeros(len(xy), bool)
        for block, rows in self.parts(xy):
            found[rows] = block.ground.unsettled.any() and block.read(block.ground.unsettled, xy[rows])
        return found

    def level(self, tiles: Tiles) -> None:
        """Turn z into the height above the terrain."""
        chosen, cells = [], []
        for span, xyz in tiles:
            heights = np.empty(len(xyz))
            for block, rows in self.parts(xyz):
                cell, part = block.surface.cell, xyz[rows]
                rough = np.column_stack([part[:, :2], block.heights(part)])
                # On level ground a cell's lowest point is its noisiest, and on a slope it is the one furthest downhill.
                # Choosing again by height above the first surface treats both alike.
                is_sunk = rough[:, 2] < -0.3 * cell
                chosen.append(one_per_cell(rough[~is_sunk & (rough[:, 2] < 0.15 * cell)], cell, quantile=0.25))
                rough[is_sunk, 2] = block.depths(part[is_sunk])
                heights[rows] = rough[:, 2]
            tiles.xyz[span, 2] = heights
            cells.append(cell)
        correction = Correction(np.concatenate(chosen), levels=1)
        for (span, xyz), cell in zip(tiles, cells, strict=True):
            tiles.xyz[span, 2] -= correction.at(xyz, cell)


class Correction:
    """What to add to the terrain so that it passes through ground points, given as (x, y, height above it)."""

    def __init__(self, points: Floats, levels: int) -> None:
        self._points, self._levels = np.asfortranarray(points[np.argsort(points[:, 0], kind="stable")]), levels

    def at(self, xy: NDArray[Any], cell: float) -> Floats:
        """At places that lie close together, with detail down to `cell`."""
        reach, points = 2 ** (self._levels + 1) * cell, self._points
        low, high = xy[:, :2].min(axis=0) - reach, xy[:, :2].max(axis=0) + reach
        strip = points[slice(*np.searchsorted(points[:, 0], [low[0], high[0]]))]
        return Surface.near(strip[(strip[:, 1] >= low[1]) & (strip[:, 1] <= high[1])], cell, self._levels).at(xy)
