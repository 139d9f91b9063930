"""Which cells of a survey are bare ground, whatever its slope, its steps, its low noise and the width of its roofs.

Cells are dropped in pits, on narrow objects (by the growing openings of Pingel, Clarke and McBride, 2013) and on wide
roofs (by the steps around them, after Sithole and Vosselman, 2005). Lengths are metres, and grids are indexed [x, y].
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage, sparse

from data.lidar.surveys.cells import Cells
from data.lidar.surveys.surface import Floats, one_per_cell, sample

Mask = NDArray[np.bool_]

_TREND_CELLS = 24  # the side of the squares whose median slopes make the trend
_PIT_WINDOW, _PIT_RANK, _PIT_DEPTH = 15, 11, 0.7  # a pit lies this far below all but a few cells of its window
_NARROW_RADIUS = 20.0
_WALL = 2.0  # the lowest step that is taken for a building's side
_SMALLEST_WIDE_ROOF, _LARGEST_ROOF = 200.0, 250.0**2  # square metres
_WALLED_SHARE = 0.4  # of a wide roof's outline; one in the corner of a survey has walls along half
_BANK_SLOPE, _SMALLEST_BANK = 0.8, 60.0  # and in square metres
_MOST_HANGING = 0.04  # of the points around a bank
_AROUND = np.ones((3, 3), bool)


class Ground(NamedTuple):
    corner: Floats  # (2,) where the grids start, in cells
    points: Floats  # (n, 3) on the ground, n > 0
    levels: NDArray[np.float32]  # each cell's lowest point, or NaN if that is not ground
    banks: Mask  # on or beside a steep face of the ground
    steps: Mask  # beside a wall with ground above and below it
    unsettled: Mask  # as likely a roof that runs off the data as the ground above a cliff


def find_ground(cells: Cells, cell: float) -> Ground:
    corner = np.floor(cells["xyz"][:, :2].min(axis=0) / cell)
    shape = (np.floor(cells["xyz"][:, :2].max(axis=0) / cell) - corner + 1).astype(int)

    def raster(xyz: Floats, values: NDArray[Any], join: np.ufunc = np.minimum) -> Floats:
        """A grid of heights is infinite where a cell is empty, as it is below where a cell has been dropped."""
        grid = np.full(shape, np.inf if join is np.minimum else 0.0)
        join.at(grid, tuple((np.floor(xyz[:, :2] / cell) - corner).astype(np.int64).T), values.astype(np.float64))
        return grid

    lowest = one_per_cell(cells["xyz"], cell)
    heights, tops = raster(lowest, lowest[:, 2]), -raster(cells["xyz"], -cells["xyz"][:, 2] - cells["rise"])
    points, hanging = (raster(cells["xyz"], cells[name], np.add) for name in ("points", "hanging"))
    banks = _banks(_filled(heights), tops, raster(cells["xyz"], cells["steepness"], np.maximum), hanging, points, cell)
    levelled = lowest[:, 2] - sample(_trend(heights), (lowest[:, :2] / cell - corner) / _TREND_CELLS + 0.5)
    grid = raster(lowest, levelled)
    surroundings = ndimage.rank_filter(grid, _PIT_RANK, _PIT_WINDOW, mode="constant", cval=np.inf)
    grid[np.isfinite(surroundings) & (grid < surroundings - _PIT_DEPTH * cell)] = np.inf
    narrow = _narrow_objects(_filled(grid), cell)
    terraces = _top_terraces(grid, banks, cell)
    narrow &= ~terraces & ~_earthworks(grid, narrow, banks, cell)
    is_covered = (narrow & np.isfinite(grid)) | (tops > heights + _WALL)
    grid[narrow] = np.inf
    unsettled = np.zeros(grid.shape, bool)
    for _ in range(3):  # a roof may stand on another
        if np.isinf(grid).all():
            break
        roofs, unsettled = (found & ~terraces for found in _wide_roofs(grid, banks, is_covered, cell))
        if not roofs.any():
            break
        grid[roofs] = np.inf
    if not (is_left := np.isfinite(grid)).any():
        return Ground(corner, lowest, np.full(shape, np.nan, np.float32), is_left, is_left, is_left)

    own, filled = tuple((np.floor(lowest[:, :2] / cell) - corner).astype(np.int64).T), _filled(grid)
    by_bank = ndimage.binary_dilation((banks > 0) & is_left, _AROUND)
    # A median keeps steps and slopes. It drops lone bumps and dents, and takes back ground that was dropped in error.
    is_ground = np.abs(levelled - ndimage.median_filter(filled, 5, mode="nearest")[own]) < 0.25 * cell
    is_ground |= (by_bank & is_left)[own] | ~is_ground.any()
    steps = ndimage.binary_dilation(is_left & (grid > ndimage.minimum_filter(grid, 3) + _WALL * cell), _AROUND, 3)
    levels = np.where(is_left, heights, np.nan).astype(np.float32)
    return Ground(corner, lowest[is_ground], levels, by_bank, steps, unsettled)


def _banks(heights: Floats, tops: Floats, steepness: Floats, hanging: Floats, points: Floats, cell: float) -> Floats:
    """On steep faces, with their lip and foot: the step from cell to cell that their slope accounts for. Elsewhere 0.

    Scrub is too rough to be a bank, and a dormer too small. A steep roof may pass, but its eaves drop further.
    """
    above, below = ndimage.maximum_filter(heights, 3), ndimage.minimum_filter(heights, 3)
    is_sheet = (hanging <= 0.2 * points) & (tops < above + cell / 2)
    is_smooth = ndimage.uniform_filter(hanging - _MOST_HANGING * points, 7) <= 0
    is_steep = is_smooth & (steepness > _BANK_SLOPE) & (above - below > 1.5 * _BANK_SLOPE * cell)
    parts = ndimage.label(ndimage.binary_dilation(is_steep & is_sheet, _AROUND) & is_sheet, _AROUND)[0]
    is_bank = (parts > 0) & (np.bincount(parts.ravel()) * cell**2 > _SMALLEST_BANK)[parts]
    return is_bank * 1.6 * cell * ndimage.maximum_filter(steepness, 3)


def _filled(grid: Floats) -> Floats:
    """Each empty cell takes its nearest neighbour's height."""
    return grid[tuple(ndimage.distance_transform_edt(np.isinf(grid), return_distances=False, return_indices=True))]


def _trend(grid: Floats) -> Floats:
    """The lie of the land, at the centres of squares, with one more all round. Median slopes do not see walls."""
    shape = tuple(-(-np.array(grid.shape) // _TREND_CELLS))
    known = np.where(np.isinf(grid), np.nan, grid)
    rises = [_median_per_square(np.diff(known, axis=axis), shape) * _TREND_CELLS for axis in (0, 1)]
    # The heights whose differences best match those rises solve Poisson's equation, which a cosine transform does.
    rises = [np.pad(rise, 1, mode="edge") for rise in rises]
    east, north = (rises[0][1:] + rises[0][:-1]) / 2, (rises[1][:, 1:] + rises[1][:, :-1]) / 2
    divergence = np.diff(east, axis=0, prepend=0, append=0) + np.diff(north, axis=1, prepend=0, append=0)
    across, along = (2 * np.cos(np.pi * np.arange(size) / size) - 2 for size in divergence.shape)
    eigenvalues = across[:, None] + along
    eigenvalues[0, 0] = np.inf
    return fft.idctn(fft.dctn(divergence) / eigenvalues)


def _median_per_square(slopes: Floats, shape: tuple[Any, ...]) -> Floats:
    """Over the square and half of each neighbour. A square with few slopes borrows the nearest one's median."""
    medians, half = np.full(shape, np.inf), _TREND_CELLS // 2
    for square in np.ndindex(shape):
        window = slopes[tuple(slice(max(i * _TREND_CELLS - half, 0), (i + 1) * _TREND_CELLS + half) for i in square)]
        gentle = window[np.abs(window) < _WALL]
        if len(gentle) >= 50:
            medians[square] = np.median(gentle)
    return _filled(medians) if np.isfinite(medians).any() else np.zeros(shape)


def _narrow_objects(surface: Floats, cell: float) -> NDArray[np.bool_]:
    """As the window grows, a hill loses a little height at each step, and an object loses all of it at one."""
    objects = np.zeros(surface.shape, bool)
    for radius in range(1, int(_NARROW_RADIUS / cell) + 1):
        opened = ndimage.grey_opening(surface, 2 * radius + 1, mode="nearest")
        objects |= surface - opened > min((0.15 + 0.15 * radius) * cell, _WALL)
        surface = opened
    return objects


class _Patches:
    """Connected cells, and their outlines. Each cell side between two patches is listed once for either of them."""

    def __init__(
        self, grid: Floats, banks: Floats, cell: float, slope: float = 1.0, within: Mask | None = None
    ) -> None:
        """Cells join up to this `slope`. Given `within`, they join across banks too, and never across its border."""
        heights = _filled(grid)
        index = np.arange(heights.size).reshape(heights.shape)
        first, second = np.append(index[:-1], index[:, :-1]), np.append(index[1:], index[:, 1:])
        steps = heights.flat[first] - heights.flat[second]
        is_bank = np.abs(steps) < np.minimum(banks.flat[first], banks.flat[second])
        joined = np.abs(steps) < slope * cell
        if within is not None:
            joined = (joined | is_bank) & (within.flat[first] == within.flat[second])
        links = sparse.coo_array((joined[joined], (first[joined], second[joined])), shape=(heights.size,) * 2)
        self.count, patches = sparse.csgraph.connected_components(links, directed=False)
        self.of_cells = patches.reshape(heights.shape)
        apart = patches[first] != patches[second]
        self.sides = patches[np.append(first[apart], second[apart])]
        self.across = patches[np.append(second[apart], first[apart])]
        self.drops, self.is_bank = np.append(steps[apart], -steps[apart]), np.tile(is_bank[apart], 2)
        edge = patches[np.concatenate([index[0], index[-1], index[:, 0], index[:, -1]])]
        self.open_length = np.bincount(edge, minlength=self.count)  # along the edge of the data
        self.outline, self.area = self.length() + self.open_length, self.cells(np.isfinite(grid)) * cell**2

    def length(self, chosen: Mask | bool = True) -> NDArray[np.int64]:
        """For each patch, in cell sides."""
        return np.bincount(self.sides[chosen].ravel(), minlength=self.count)

    def cells(self, chosen: Mask) -> NDArray[np.int64]:
        return np.bincount(self.of_cells[chosen], minlength=self.count)


def _top_terraces(grid: Floats, banks: Floats, cell: float) -> Mask:
    """A terrace has a step up on one side and a step down on the other. The top one has only the flight below it."""
    patches = _Patches(grid, banks, cell, slope=0.3)
    is_wide = patches.area > _SMALLEST_WIDE_ROOF  # a bank's face falls apart into small patches
    falls, rises = ((sign * patches.drops > _WALL) & is_wide[patches.across] for sign in (1, -1))

    def steps_down_to(lower: Mask) -> Mask:
        return patches.length(falls & lower[patches.across]) > patches.length(falls) / 2

    is_terrace = is_wide & (np.minimum(patches.length(falls), patches.length(rises)) > 0.1 * patches.outline)
    return ((patches.open_length > 0) & steps_down_to(is_terrace & steps_down_to(is_terrace)))[patches.of_cells]


def _earthworks(grid: Floats, narrow: Mask, banks: Floats, cell: float) -> Mask:
    """Narrow objects that rise by banks and not by walls: a dam, a spoil heap, the corner of a bench."""
    if not banks.any():
        return np.zeros_like(narrow)
    patches = _Patches(grid, banks, cell, within=narrow)
    banked, walled = patches.length(patches.is_bank), patches.length((patches.drops > cell) & ~patches.is_bank)
    return ((banked > 0.25 * patches.length()) & (walled < banked / 5))[patches.of_cells]


def _wide_roofs(grid: Floats, banks: Floats, is_covered: Mask, cell: float) -> tuple[Mask, Mask]:
    """Patches with a wall down along much of their outline, and those that may be such but run off the data."""
    patches = _Patches(grid, banks, cell)
    down, up = (patches.length((sign * patches.drops > _WALL) & ~patches.is_bank) for sign in (1, -1))
    walled = (down - up) / patches.outline
    is_raised = (patches.area > _SMALLEST_WIDE_ROOF) & (walled > 0.1)
    is_roof, is_bare = is_raised & (walled > _WALLED_SHARE), patches.cells(is_covered) * cell**2 < 0.05 * patches.area
    is_unsettled = is_raised & ~is_roof & is_bare & (patches.open_length > 0) & (patches.area < _LARGEST_ROOF)
    return is_roof[patches.of_cells] & np.isfinite(grid), is_unsettled[patches.of_cells]
