"""The other files of a survey that bear on one of them, found by their headers alone.

Everything is measured on grids that are fixed to the map, so it does not matter where a survey was cut into files.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pyproj import CRS

from data.formats import las
from data.formats.crs import read_crs
from data.formats.metric_frames import MetricFrame
from data.lidar.surveys.files import frame_of
from data.lidar.surveys.settings import SurveySettings
from data.lidar.surveys.tiles import cell_keys
from engines.errors import InputError, input_warnings

Box = NDArray[np.float64]  # (2, 2): the lowest x and y, and the highest, in metres
Index = tuple[int, int]

BLOCK = 384.0  # the side of a block of terrain
BLOCK_MARGIN = 128.0  # how far it looks past its edges
CORRECTION_REACH = 8.0  # how far a ground point moves the terrain around it
_GAP = 20.0  # between files that still touch
_OUTWARD = np.array([[-1.0], [1.0]])


def by_block(xy: NDArray[Any], side: float = BLOCK) -> Iterator[tuple[Index, NDArray[np.int64]]]:
    """Each occupied block's index, and the rows that lie in it."""
    keys = cell_keys(xy, side)
    order = np.argsort(keys, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(xy) else ():
        east, north = np.floor(xy[rows[0], :2] / side).astype(int).tolist()
        yield (east, north), rows


def grown(box: Box, by: float) -> Box:
    return box + by * _OUTWARD


def block_window(index: Index) -> Box:
    return grown(BLOCK * (np.array(index) + np.array([[0], [1]])), BLOCK_MARGIN)


def seen_with(box: Box, settings: SurveySettings) -> Box:
    """Where the points lie that share a window with those in `box`, or level one that does."""
    return grown(_on_grid(box, settings.tile), settings.overlap + CORRECTION_REACH)


def meet(boxes: NDArray[np.float64], box: Box) -> NDArray[np.bool_]:
    """For (..., 2, 2) boxes."""
    return ((boxes[..., 0, :] <= box[1]) & (boxes[..., 1, :] >= box[0])).all(axis=-1)


def _on_grid(box: Box, side: float) -> Box:
    return side * (np.floor(box / side) + np.array([[0], [1]]))


class Neighbours:
    """Among LAS and LAZ files. One that cannot be read has none and is none: its own line will say why."""

    def __init__(self, paths: Sequence[Path], settings: SurveySettings) -> None:
        self._settings, bounds = settings, {}
        for path in (path for path in paths if path.suffix.lower() in las.LAS_SUFFIXES):
            with suppress(InputError):
                if (header := las.read_header(path)).point_count and np.isfinite([header.mins, header.maxs]).all():
                    bounds[path] = header.mins, header.maxs
        self._paths, self._bounds = list(bounds), np.array(list(bounds.values())).reshape(-1, 2, 3)
        self._rows = {path: row for row, path in enumerate(self._paths)}
        self._system = cache(self._read_system)
        self._systems: list[CRS | None] = []
        self._frames: dict[int, MetricFrame] = {}  # by system; PROJ takes long to make one

    def of(self, path: Path) -> tuple[Path, ...]:
        """The files in its coordinate system that join up with it, as far out as its terrain looks."""
        if path not in self._rows or len(self._paths) < 2:
            return ()
        token = input_warnings.set([])  # they are given when the file is read
        try:
            return self._joining(self._rows[path])
        except InputError:
            return ()
        finally:
            input_warnings.reset(token)

    def _joining(self, own: int) -> tuple[Path, ...]:
        path, bounds = self._paths[own], self._bounds
        frame = self._frames.get(self._system(own))
        if frame is None or frame.is_reprojected or frame.crs is None:  # those depend on more than the system
            frame = self._frames[self._system(own)] = frame_of(path, las.read_header(path), self._settings)
        low, high = frame.bounds(*bounds[own])
        box = np.array([low[:2], high[:2]])
        reach = grown(_on_grid(seen_with(box, self._settings), BLOCK), BLOCK_MARGIN)
        outer = frame.from_metres(
            np.array([(x, y, z) for x in reach[:, 0] for y in reach[:, 1] for z in (low[2], high[2])])
        )
        near = np.flatnonzero(meet(bounds[:, :, :2], np.array([outer.min(axis=0), outer.max(axis=0)])[:, :2]))
        rows = [row for row in near.tolist() if row != own and self._system(row) == self._system(own)]
        # Of two surveys of one place, the file's own has the more alike names.
        rows.sort(key=lambda row: -len(os.path.commonprefix([str(path), str(self._paths[row])])))  # noqa: RUF071
        if frame.is_reprojected:
            boxes = np.array([frame.bounds(*bounds[row]) for row in rows]).reshape(-1, 2, 3)[:, :, :2]
        else:
            boxes = (bounds[rows] * frame.units)[:, :, :2]
        return tuple(sorted(self._paths[rows[number]] for number in _mosaic(box, boxes)))

    def _read_system(self, row: int) -> int:
        """The same number for equal systems, however they are spelt."""
        system = read_crs(las.read_header(self._paths[row]))
        if system not in self._systems:
            self._systems.append(system)
        return self._systems.index(system)


def _mosaic(start: Box, boxes: NDArray[np.float64]) -> Iterator[int]:
    """Grow outward from `start`, preferring earlier boxes.

    Two files that mostly cover the same place are two surveys of it, or a copy, so only one of them is taken.
    """
    latest = start
    areas, is_free, is_touching = (
        np.ptp(boxes, axis=1).prod(axis=1),
        np.ones(len(boxes), bool),
        np.zeros(len(boxes), bool),
    )
    while True:
        shared = (np.minimum(boxes[:, 1], latest[1]) - np.maximum(boxes[:, 0], latest[0])).clip(min=0).prod(axis=1)
        is_free &= shared <= np.minimum(areas, np.ptp(latest, axis=0).prod()) / 2
        is_touching |= meet(boxes, grown(latest, _GAP))
        if not (is_free & is_touching).any():
            return
        yield (number := int((is_free & is_touching).argmax()))
        latest, is_free[number] = boxes[number], False
