"""A LAS/LAZ survey cut into square tiles, each seen with an overlap of its neighbours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.input_errors import InputError
from data.lidar.scan import Piece, Scan

GROUND_HEIGHT = -1.7  # where a window's ground is put: where a car's sensor sees it, so that every model finds it there
_GROUND_QUANTILE = 0.02  # above most low noise
_BRIGHTNESS_FIELDS = ("intensity", "red", "green", "blue", "nir")
_EAST = 2**32  # a tile's key is column * _EAST + row
_MAX_HALVINGS = 10


@dataclass
class SurveySettings:
    tile: float = 40.0  # metres
    overlap: float = 4.0  # metres of context on each side
    max_window_points: int = 300_000  # a denser tile is quartered until it fits
    max_points: int = 200_000_000  # per file
    metres_per_unit: float | None = None  # unset: what the file's coordinate system states, else 1
    label_field: str = "classification"
    output_field: str = "classification"
    val_fraction: float = 0.2  # without a val/ folder, the eastern part of each file is held out
    cache_dir: str | None = None  # unset: <run_dir>/cache

    def __post_init__(self) -> None:
        if not (1 <= self.tile <= 1000 and 0 <= self.overlap <= self.tile):
            raise ValueError("task.las.tile must be 1 to 1000 metres, and task.las.overlap between 0 and the tile.")
        if self.max_window_points < 100 or not 0 < self.val_fraction < 1:
            raise ValueError("task.las.max_window_points must be 100 or more, and task.las.val_fraction in (0, 1).")
        if self.metres_per_unit is not None and not self.metres_per_unit > 0:
            raise ValueError("task.las.metres_per_unit must be above 0, such as 0.3048 for feet.")


@dataclass(frozen=True)
class Survey:
    """Points sorted by tile. Positions are relative to their own tile, so float32 holds them at any extent."""

    xyz: NDArray[np.float32]  # (N, 3) metres; x and y from the tile's centre
    attributes: NDArray[np.float32]  # (N, A)
    labels: NDArray[np.int32]  # (N,) raw ids
    file_rows: NDArray[np.int64]  # (N,) each point's place in the file
    keys: NDArray[np.int64]  # (T,) sorted
    edges: NDArray[np.int64]  # (T + 1,) tile t holds the points edges[t]:edges[t + 1]

    def save(self, folder: Path) -> None:
        for part in fields(self):
            np.save(folder / f"{part.name}.npy", getattr(self, part.name))

    @classmethod
    def open(cls, folder: Path) -> "Survey":
        return cls(*(np.load(folder / f"{part.name}.npy", mmap_mode="r") for part in fields(cls)))

    def positions(self, points: NDArray[np.int64], tile: float) -> NDArray[np.float64]:
        """(n, 3) metres, in one frame for the whole survey."""
        keys = self.keys[np.searchsorted(self.edges, points, side="right") - 1]
        columns = (keys + _EAST // 2) // _EAST
        return self.xyz[points] + tile * np.stack([columns, keys - columns * _EAST, np.zeros_like(keys)], axis=1)


def read_survey(
    path: Path,
    settings: SurveySettings,
    attributes: Sequence[str],
    labelled: bool = False,
    part: tuple[float, float] = (0, 1),
) -> Survey:
    """`part` keeps the points between two quantiles of x."""
    from data import las  # laspy is needed for surveys only

    header = las.read_header(path)
    count = header.point_count
    if count > settings.max_points:
        raise InputError(
            f"{path} has {count:,} points, more than task.las.max_points. Split it, or raise the limit if you have "
            f"{100 * count / 1e9:.0f} GB of memory."
        )
    for name in (*attributes, *([settings.label_field] if labelled else [])):
        las.require_field(path, header, name)
    unit = settings.metres_per_unit
    across, up = (unit, unit) if unit else las.metres_per_unit(path, header) or (1.0, 1.0)

    xyz, values = np.empty((count, 3), np.float32), np.empty((count, len(attributes)), np.float32)
    labels, keys = np.zeros(count, np.int32), np.empty(count, np.int64)
    span = slice(0, 0)
    for chunk in las.read_chunks(path):
        span = slice(span.stop, span.stop + len(chunk))
        metres = (las.coordinates(chunk) - np.nan_to_num(header.mins)) * (across, across, up)
        metres = metres.round(6)  # so that a point on a tile's edge falls the same way in any unit and origin
        tiles = np.floor(metres[:, :2] / settings.tile)
        metres[:, :2] -= (tiles + 0.5) * settings.tile
        xyz[span], keys[span] = metres, tiles.astype(np.int64) @ np.array([_EAST, 1])
        for column, name in enumerate(attributes):
            values[span, column] = chunk[name]
        if labelled:
            labels[span] = chunk[settings.label_field]
    for column, name in enumerate(attributes):
        if name in _BRIGHTNESS_FIELDS and count:
            # Vendors store 8, 12 or 16 uncalibrated bits, so only the ratio to the file's mean carries over.
            values[:, column] = np.tanh(values[:, column] / max(2 * values[:, column].mean(dtype=np.float64), 1e-9))

    rows = np.argsort(keys, kind="stable")
    if part != (0, 1) and count:
        east = ((keys + _EAST // 2) // _EAST * settings.tile + xyz[:, 0])[rows]
        low, high = np.quantile(east, part)
        rows = rows[(east >= low) & ((east < high) | (part[1] == 1))]
    keys = keys[rows]
    starts = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))
    return Survey(xyz[rows], values[rows], labels[rows], rows, keys[starts], np.append(starts, len(rows)))


@dataclass(frozen=True)
class Windows:
    """Cuts scans out of a survey. Their labels are still raw ids."""

    survey: Survey
    settings: SurveySettings
    attributes: Sequence[str]

    def covering(self, tile: int) -> Iterator[tuple[Piece, NDArray[np.int64]]]:
        """Pieces that together own each of the tile's points once, with the survey rows of the points they own."""
        rows, xyz = self._around(tile, np.zeros(2))
        own = (rows >= self.survey.edges[tile]) & (rows < self.survey.edges[tile + 1])
        yield from self._quartered(rows, xyz, own, 0)

    def random(self, tile: int, rng: np.random.Generator) -> Scan:
        """A window centred on one of the tile's points."""
        centre = self.survey.xyz[rng.integers(self.survey.edges[tile], self.survey.edges[tile + 1]), :2]
        rows, xyz = self._around(tile, centre)
        if len(rows) > self.settings.max_window_points:
            nearest = np.argpartition(_distance(xyz), self.settings.max_window_points)
            kept = np.sort(nearest[: self.settings.max_window_points])
            rows, xyz = rows[kept], xyz[kept]
        return self._scan(rows, xyz)

    @property
    def _reach(self) -> float:
        return self.settings.tile / 2 + self.settings.overlap

    def _around(self, tile: int, centre: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The rows within reach of `centre`, a position in the tile, and their positions relative to it."""
        survey, found = self.survey, []
        for east, north in product(range(-2, 3), repeat=2):
            shift = np.array([*(self.settings.tile * np.array([east, north]) - centre), 0], np.float32)
            key = survey.keys[tile] + east * _EAST + north
            other = min(int(np.searchsorted(survey.keys, key)), len(survey.keys) - 1)
            if survey.keys[other] == key and np.abs(shift).max() <= self._reach + self.settings.tile / 2:
                xyz = survey.xyz[survey.edges[other] : survey.edges[other + 1]] + shift
                inside = np.flatnonzero(_distance(xyz) <= self._reach)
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
        lift = GROUND_HEIGHT - np.quantile(xyz[:, 2], _GROUND_QUANTILE)
        attributes = dict(zip(self.attributes, self.survey.attributes[rows].T, strict=True))
        return Scan.of(xyz + np.array([0, 0, lift], np.float32), self.survey.labels[rows], **attributes)


def _distance(xyz: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.maximum(np.abs(xyz[:, 0]), np.abs(xyz[:, 1]))
