"""What the search for the ground needs of a survey's points: a few numbers for each square metre."""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.lidar.surveys.surface import Floats
from data.lidar.surveys.tiles import cell_keys, square_counts

Cells = NDArray[Any]

CELL = np.dtype(
    [
        ("xyz", "f8", 3),  # the lowest point
        ("points", "f4"),
        ("hanging", "f4"),  # how many of them; see `relief`
        ("steepness", "f4"),  # their greatest
        ("rise", "f4"),  # metres from the lowest to the highest
    ]
)
_POINTS_PER_CELL = 4  # at least; cells grow past 1 m to hold them
_STEEPEST = 7.0  # 82°; what is steeper is a wall, or hangs over
_ROUGHNESS = 0.3  # metres


def terrain_cell(density: float) -> float:
    """The finest detail that `density` points per square metre support."""
    return max(1.0, round(2 * (_POINTS_PER_CELL / density) ** 0.5) / 2)


def summarise(xyz: Floats) -> Cells:
    """Of one tile's points. Strays take no part."""
    density = float(np.median(square_counts(xyz[:, :2])))
    kept = xyz[accompanied(xyz, density)]
    hanging, steepness = relief(kept, density)
    keys = cell_keys(kept, 1.0)
    order = np.lexsort((kept[:, 2], keys))
    starts = np.flatnonzero(np.diff(keys[order], prepend=keys[order[0]] - 1))
    cells, stops = np.empty(len(starts), CELL), np.append(starts[1:], len(order))
    share = len(kept) / len(xyz)  # so that the counts give the density with the strays
    cells["xyz"], cells["points"] = kept[order[starts]], (stops - starts) / share
    cells["hanging"] = np.add.reduceat(hanging[order], starts, dtype=np.float32) / share
    cells["steepness"] = np.maximum.reduceat(steepness[order], starts)
    cells["rise"] = kept[order[stops - 1], 2] - cells["xyz"][:, 2]
    return cells


def accompanied(xyz: Floats, density: float) -> NDArray[np.bool_]:
    """Whether a point has company in the 27 flat boxes around it. If none has, all count."""
    cell = terrain_cell(density)
    boxes = np.floor(xyz / (cell, cell, cell / 2)).astype(np.int64)
    keys, inverse, counts = np.unique(
        (boxes - boxes[0]) @ np.array([2**48, 2**32, 1]), return_inverse=True, return_counts=True
    )
    running, around = np.append(0, counts.cumsum()), np.zeros_like(counts)
    for east, north in product((-(2**48), 0, 2**48), (-(2**32), 0, 2**32)):
        column = keys + east + north
        around += running[np.searchsorted(keys, column + 2)] - running[np.searchsorted(keys, column - 1)]
    kept = around[inverse] > int(np.clip(density * cell**2 / 6, 1, 4))
    return kept | ~kept.any()


def relief(xyz: Floats, density: float) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
    """What tells a bank from a wall, though both may rise by metres within a cell.

    A point is hanging if another lies almost straight below it, as at eaves, walls and crowns. Any other point's
    steepness is the lesser of its slopes up and down, so it is high on a bank's face and 0 on the rim of a roof.
    """
    spacing = max(0.5, 1.4 / density**0.5)  # holds about two points
    corner = np.floor(xyz.min(axis=0) / spacing) - 1
    x, y, z = np.ascontiguousarray((xyz - corner * spacing).T, np.float32)
    stride = int(y.max() / spacing) + 3
    squares = (x / spacing).astype(np.int64) * stride + (y / spacing).astype(np.int64)
    lowest = np.full((3, squares.max() + stride + 2), np.inf, np.float32)
    np.minimum.at(lowest[2], squares, z)
    is_lowest = z == lowest[2, squares]
    lowest[0, squares[is_lowest]], lowest[1, squares[is_lowest]] = x[is_lowest], y[is_lowest]
    lowest[np.isinf(lowest)] = np.nan

    hanging, down, up = np.zeros(len(z), bool), np.zeros_like(z), np.zeros_like(z)
    for east, north in product((-stride, 0, stride), (-1, 0, 1)):
        other = lowest.take(squares + east + north, axis=1)
        drop, run = z - other[2], np.sqrt((x - other[0]) ** 2 + (y - other[1]) ** 2) + np.float32(1e-3)
        hanging |= drop > _STEEPEST * run + _ROUGHNESS
        slope = np.where((np.abs(drop) > _ROUGHNESS) & (-drop < _STEEPEST * run), drop / run, 0)
        down, up = np.maximum(down, slope), np.maximum(up, -slope)
    return hanging, np.minimum(down, up) * ~hanging
