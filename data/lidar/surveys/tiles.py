"""A LAS/LAZ survey cut into square tiles, each seen with an overlap of its neighbours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from data.lidar.scan import BRIGHTNESS_FIELDS, Piece, Scan
from data.lidar.surveys.settings import SurveySettings

if TYPE_CHECKING:
    from data.lidar.surveys.files import SurveyFile

GROUND_HEIGHT = -1.7  # where a window's ground is put: where a car's sensor sees it, so that every model finds it there
_GROUND_QUANTILE = 0.02  # above most low noise
_EAST = 2**32  # a tile's key is column * _EAST + row
_MAX_HALVINGS = 10
_DENSITY_SQUARE = 5.0  # metres


@dataclass(frozen=True)
class Tiles:
    """Points sorted by tile. Positions are relative to their own tile, so float32 holds them at any extent."""

    xyz: NDArray[np.float32]  # (N, 3) metres; x and y from the tile's centre; z above the terrain, if that is on
    attributes: NDArray[np.float32]  # (N, A)
    labels: NDArray[np.int32]  # (N,) raw ids
    file_rows: NDArray[np.int64]  # (N,) each point's place in the file
    keys: NDArray[np.int64]  # (T,) sorted
    edges: NDArray[np.int64]  # (T + 1,) tile t holds the points edges[t]:edges[t + 1]

    def save(self, folder: Path) -> None:
        for part in fields(self):
            np.save(folder / f"{part.name}.npy", getattr(self, part.name))

    @classmethod
    def open(cls, folder: Path) -> "Tiles":
        return cls(*(np.load(folder / f"{part.name}.npy", mmap_mode="r") for part in fields(cls)))

    def positions(self, points: NDArray[np.int64], tile: float) -> NDArray[np.float64]:
        """(n, 3) metres, in one frame for the whole survey."""
        keys = self.keys[np.searchsorted(self.edges, points, side="right") - 1]
        columns = (keys + _EAST // 2) // _EAST
        return self.xyz[points] + tile * np.stack([columns, keys - columns * _EAST, np.zeros_like(keys)], axis=1)

    def between(self, part: tuple[float, float], tile: float) -> "Tiles":
        """The points between two quantiles of x."""
        if part == (0, 1) or not len(self.keys):
            return self
        keys = np.repeat(self.keys, np.diff(self.edges))
        east = (keys + _EAST // 2) // _EAST * tile + self.xyz[:, 0]
        low, high = np.quantile(east, part)
        rows = np.flatnonzero((east >= low) & ((east < high) | (part[1] == 1)))
        kept = _sorted_tiles(self.xyz, self.attributes, self.labels, rows, keys)
        return replace(kept, file_rows=self.file_rows[rows])

    def density(self) -> float:
        """Points per square metre: the median over occupied squares, which gaps and edges hardly move."""
        counts: list[NDArray[Any]] = []
        for start, stop in list(pairwise(self.edges))[:: len(self.keys) // 200 + 1]:
            xy = self.xyz[start:stop, :2]
            squares = ((xy - xy.min(axis=0)) / _DENSITY_SQUARE).astype(np.int64)
            counts.append(np.unique(squares @ np.array([_EAST, 1]), return_counts=True)[1])
        return float(np.median(np.concatenate(counts))) / _DENSITY_SQUARE**2


def cut_tiles(file: "SurveyFile", settings: SurveySettings, attributes: Sequence[str], labelled: bool = False) -> Tiles:
    count = file.header.point_count
    file.require(*attributes)
    if labelled:
        file.require_labels()
    xyz, values = np.empty((count, 3), np.float32), np.empty((count, len(attributes)), np.float32)
    labels, keys, used = np.zeros(count, np.int32), np.empty(count, np.int64), np.empty(count, bool)
    for span, chunk in file.chunks():
        metres = file.metres(chunk)
        tiles = np.floor(metres[:, :2] / settings.tile)
        metres[:, :2] -= (tiles + 0.5) * settings.tile
        xyz[span], keys[span] = metres, tiles.astype(np.int64) @ np.array([_EAST, 1])
        used[span] = ~file.left_out(chunk)
        for column, name in enumerate(attributes):
            values[span, column] = file.attribute(chunk, name)
        if labelled:
            labels[span] = chunk[settings.label_field]
    for column, name in enumerate(attributes):
        if name in BRIGHTNESS_FIELDS and used.any():
            # Vendors store 8, 12 or 16 uncalibrated bits, so only the ratio to the file's mean carries over.
            mean = values[:, column].mean(dtype=np.float64, where=used)
            values[:, column] = np.tanh(values[:, column] / max(2 * mean, 1e-9))

    rows = np.argsort(keys, kind="stable")
    survey = _sorted_tiles(xyz, values, labels, rows[used[rows]], keys)
    del xyz, values, labels, keys, rows
    if settings.above_terrain and len(survey.keys):
        _subtract_terrain(survey, settings.tile)
    return survey


def _sorted_tiles(
    xyz: NDArray[Any], values: NDArray[Any], labels: NDArray[Any], rows: NDArray[np.int64], keys: NDArray[np.int64]
) -> Tiles:
    keys = keys[rows]
    starts = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))
    return Tiles(xyz[rows], values[rows], labels[rows], rows, keys[starts], np.append(starts, len(rows)))


def _subtract_terrain(survey: Tiles, tile: float) -> None:
    from data.lidar.surveys.terrain import estimate_terrain, heights_above  # and so is SciPy

    def tiles() -> Iterator[NDArray[np.float64]]:
        return (survey.positions(np.arange(*span), tile) for span in pairwise(survey.edges))

    terrain = estimate_terrain(tiles, survey.density())
    for start, xyz in zip(survey.edges, tiles(), strict=False):
        survey.xyz[start : start + len(xyz), 2] = heights_above(terrain, xyz)


@dataclass(frozen=True)
class Windows:
    """Cuts scans out of a survey. Their labels are still raw ids."""

    survey: Tiles
    settings: SurveySettings
    attributes: Sequence[str]

    def covering(self, tile: int) -> Iterator[tuple[Piece, NDArray[np.int64]]]:
        """Pieces that together own each of the tile's points once, with the survey rows of the points they own."""
        rows, xyz = self._around(tile, np.zeros(2), self._reach)
        own = (rows >= self.survey.edges[tile]) & (rows < self.survey.edges[tile + 1])
        yield from self._quartered(rows, xyz, own, 0)

    def random(self, tile: int, rng: np.random.Generator) -> Scan:
        """A window centred on one of the tile's points or, if it has a size of its own, on any of the survey's."""
        edges, side = self.survey.edges, self.settings.training_window
        point = rng.integers(edges[-1]) if side else rng.integers(edges[tile], edges[tile + 1])
        tile = int(np.searchsorted(edges, point, side="right")) - 1
        rows, xyz = self._around(tile, self.survey.xyz[point, :2], side / 2 if side else self._reach)
        if len(rows) > self.settings.max_window_points:
            nearest = np.argpartition(_distance(xyz), self.settings.max_window_points)
            kept = np.sort(nearest[: self.settings.max_window_points])
            rows, xyz = rows[kept], xyz[kept]
        return self._scan(rows, xyz)

    @property
    def _reach(self) -> float:
        return self.settings.tile / 2 + self.settings.overlap

    def _around(self, tile: int, centre: NDArray[Any], reach: float) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The rows within reach of `centre`, a position in the tile, and their positions relative to it."""
        survey, found = self.survey, []
        for east, north in product(range(-2, 3), repeat=2):
            shift = np.array([*(self.settings.tile * np.array([east, north]) - centre), 0], np.float32)
            key = survey.keys[tile] + east * _EAST + north
            other = min(int(np.searchsorted(survey.keys, key)), len(survey.keys) - 1)
            if survey.keys[other] == key and np.abs(shift).max() <= reach + self.settings.tile / 2:
                xyz = survey.xyz[survey.edges[other] : survey.edges[other + 1]] + shift
                inside = np.flatnonzero(_distance(xyz) <= reach)
                found.append((inside + survey.edges[other], xyz[inside]))
        return np.concatenate([rows for rows, _ in found]), np.concatenate([xyz for _, xyz in found])

    def _quartered(
        self, rows: NDArray[np.int64], xyz: NDArray[np.float32], own: NDArray[np.bool_], halvings: int
    ) -> Iterator[tuple[Piece, NDArray[np.int64]]]:
        if not own.any():
            return
        if len(rows) <= self.settings.max_window_points or halvings == _MAX_HALVINGS:
            yield Piece(self._scan(rows, xyz), own), rows[own]
            return
        step, reach = self.settings.tile / 2 ** (halvings + 2), self._reach / 2 ** (halvings + 1)
        for east, north in product((False, True), repeat=2):
            owned = own & ((xyz[:, 0] >= 0) == east) & ((xyz[:, 1] >= 0) == north)
            centred = xyz - np.array([step if east else -step, step if north else -step, 0], np.float32)
            kept = np.flatnonzero(owned | (_distance(centred) <= reach))
            yield from self._quartered(rows[kept], centred[kept], owned[kept], halvings + 1)

    def _scan(self, rows: NDArray[np.int64], xyz: NDArray[np.float32]) -> Scan:
        lift = 0 if self.settings.above_terrain else GROUND_HEIGHT - np.quantile(xyz[:, 2], _GROUND_QUANTILE)
        attributes = dict(zip(self.attributes, self.survey.attributes[rows].T, strict=True))
        return Scan.of(xyz + np.array([0, 0, lift], np.float32), self.survey.labels[rows], **attributes)


def _distance(xyz: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.maximum(np.abs(xyz[:, 0]), np.abs(xyz[:, 1]))
