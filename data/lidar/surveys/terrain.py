"""The bare ground under an unclassified survey, whatever its slope, its low noise and the width of its roofs.

Of each cell's lowest point, those in pits, on narrow objects (by the growing openings of Pingel, Clarke and McBride,
2013) and on wide roofs (by the steps around them, after Sithole and Vosselman, 2005) are dropped. Lengths are metres.
"""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage, sparse

from data.lidar.surveys.surface import Floats, Surface, by_block, cell_keys, near_block, sample

_POINTS_PER_CELL = 4  # at least; cells grow past 1 m to hold them
_TREND_CELLS = 24  # the side of the squares whose median slopes make the trend
_PIT_WINDOW, _PIT_RANK, _PIT_DEPTH = 15, 11, 0.7  # a pit lies this far below all but a few cells of its window
_SUNK = 0.2  # further below the terrain than the scatter of ground points
_NARROW_RADIUS = 20.0
_WALL = 2.0  # the lowest step that is taken for a building's side
_SMALLEST_WIDE_ROOF = 200.0  # square metres
_WALLED_SHARE = 0.4  # of a wide roof's outline; one in the corner of a file has walls along half


def terrain_cell(density: float) -> float:
    """The finest detail that `density` points per square metre support."""
    return max(1.0, round(2 * (_POINTS_PER_CELL / density) ** 0.5) / 2)


def estimate_terrain(parts: Callable[[], Iterable[Floats]], density: float) -> Surface:
    """`parts()` gives the survey's (n, 3) points a patch at a time, and is called twice. No patch is empty."""
    cell = terrain_cell(density)
    company = int(np.clip(density * cell**2 / 6, 1, 4))
    lowest = np.concatenate([one_per_cell(_accompanied(xyz, cell, company), cell) for xyz in parts()])
    lowest = np.asfortranarray(lowest[np.argsort(lowest[:, 0], kind="stable")])
    is_ground = np.zeros(len(lowest), bool)
    for block, own in by_block(lowest, cell):
        rows = near_block(lowest, block, cell)
        is_ground[own] = _on_ground(lowest[rows], cell)[np.searchsorted(rows, own)]
    rough = Surface(lowest[is_ground] if is_ground.any() else lowest, cell)

    # On level ground a cell's lowest point is its noisiest, and on a slope it is the one furthest downhill. Choosing
    # again by height above the first surface treats both alike.
    chosen = []
    for xyz in parts():
        heights = xyz[:, 2] - rough.at(xyz)
        near = (heights > -0.3 * cell) & (heights < 0.15 * cell)
        chosen.append(one_per_cell(xyz[near], cell, heights[near], quantile=0.25))
    return Surface(np.concatenate(chosen), cell) if any(map(len, chosen)) else rough


def heights_above(terrain: Surface, xyz: Floats) -> Floats:
    """A smooth surface passes above the foot of a wall or cliff, so depths are taken from its lowest part nearby."""
    heights = xyz[:, 2] - terrain.at(xyz)
    sunk = np.flatnonzero(heights < -_SUNK)
    around = (terrain.at(xyz[sunk, :2] + 2 * terrain.cell * np.array(step)) for step in product((-1, 0, 1), repeat=2))
    heights[sunk] = np.minimum(xyz[sunk, 2] - np.min(list(around), axis=0), -_SUNK)
    return heights


def one_per_cell(xyz: Floats, cell: float, heights: Floats | None = None, quantile: float = 0.0) -> Floats:
    """Each cell's point at this quantile of `heights`, which are z unless given."""
    keys = cell_keys(xyz, cell)
    order = np.argsort(xyz[:, 2] if heights is None else heights, kind="stable")
    order = order[np.argsort(keys[order], kind="stable")]
    starts = np.flatnonzero(np.diff(keys[order], prepend=keys[order[:1]] - 1))
    return xyz[order[starts + (np.diff(starts, append=len(order)) * quantile).astype(np.int64)]]


def _accompanied(xyz: Floats, cell: float, company: int) -> Floats:
    """Without the points that have fewer than `company` others in the 27 flat boxes around them, unless all do."""
    boxes = np.floor(xyz / (cell, cell, cell / 2)).astype(np.int64)
    keys, inverse, counts = np.unique(
        (boxes - boxes[0]) @ np.array([2**48, 2**32, 1]), return_inverse=True, return_counts=True
    )
    running, around = np.append(0, counts.cumsum()), np.zeros_like(counts)
    for east, north in product((-(2**48), 0, 2**48), (-(2**32), 0, 2**32)):
        column = keys + east + north
        around += running[np.searchsorted(keys, column + 2)] - running[np.searchsorted(keys, column - 1)]
    kept = around[inverse] > company
    return xyz[kept] if kept.any() else xyz


def _on_ground(lowest: Floats, cell: float) -> NDArray[np.bool_]:
    where = lowest[:, :2] / cell - np.floor(lowest[:, :2].min(axis=0) / cell)
    cells = tuple(where.astype(np.int64).T)

    def raster(values: Floats) -> Floats:
        """Infinite where a cell is empty, as it is below where a cell has been dropped."""
        grid = np.full(where.max(axis=0).astype(int) + 1, np.inf)
        np.minimum.at(grid, cells, values)
        return grid

    levelled = lowest[:, 2] - sample(_trend(raster(lowest[:, 2])), where / _TREND_CELLS + 0.5)
    grid = raster(levelled)
    surroundings = ndimage.rank_filter(grid, _PIT_RANK, _PIT_WINDOW, mode="constant", cval=np.inf)
    grid[np.isfinite(surroundings) & (grid < surroundings - _PIT_DEPTH * cell)] = np.inf
    grid[_narrow_objects(_filled(grid), cell)] = np.inf
    for _ in range(3):  # a roof may stand on another
        roofs = _wide_roofs(grid, cell) if np.isfinite(grid).any() else np.zeros(grid.shape, bool)
        if not roofs.any():
            break
        grid[roofs] = np.inf
    if not np.isfinite(grid).any():
        return np.zeros(len(lowest), bool)
    # A median keeps steps and slopes. It drops lone bumps and dents, and takes back ground that was dropped in error.
    return np.abs(levelled - ndimage.median_filter(_filled(grid), 5, mode="nearest")[cells]) < 0.25 * cell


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


def _wide_roofs(grid: Floats, cell: float) -> NDArray[np.bool_]:
    """Connected patches with a wall down along much of their outline, in which the edge of the data counts too."""
    heights, index = _filled(grid).ravel(), np.arange(grid.size).reshape(grid.shape)
    first, second = np.append(index[:-1], index[:, :-1]), np.append(index[1:], index[:, 1:])
    steps = heights[first] - heights[second]
    joined = np.abs(steps) < _WALL / 2 * cell
    links = sparse.coo_array((joined[joined], (first[joined], second[joined])), shape=(grid.size, grid.size))
    count, patches = sparse.csgraph.connected_components(links, directed=False)
    apart = patches[first] != patches[second]
    sides, drops = patches[np.append(first[apart], second[apart])], np.append(steps[apart], -steps[apart])
    edge = patches[np.concatenate([index[0], index[-1], index[:, 0], index[:, -1]])]
    outline = np.bincount(np.append(sides, edge), minlength=count)
    # A wall up counts against a patch, since a terrace has one on one side and a wall down on the other.
    walled = np.bincount(sides, np.sign(drops) * (np.abs(drops) > _WALL), count) > _WALLED_SHARE * outline
    wide = np.bincount(patches[np.isfinite(grid).ravel()], minlength=count) * cell**2 > _SMALLEST_WIDE_ROOF
    return (walled & wide)[patches].reshape(grid.shape) & np.isfinite(grid)
