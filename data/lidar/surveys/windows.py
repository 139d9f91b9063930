"""What the network sees of a survey at once: a tile with an overlap of those around it, or a random square."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.lidar.scan import Piece, Scan
from data.lidar.surveys.settings import SurveySettings
from data.lidar.surveys.tiles import EAST, Tiles

_GROUND_HEIGHT = -1.7  # without a terrain, a window's ground is put where a car's sensor sees it
_GROUND_QUANTILE = 0.02  # above most low noise
_MAX_HALVINGS = 10


@dataclass(frozen=True)
class Windows:
    """Cuts scans out of a survey. Their labels are still raw ids."""

    tiles: Tiles
    settings: SurveySettings
    attributes: Sequence[str]

    def covering(self, tile: int) -> Iterator[tuple[Piece, NDArray[np.int64]]]:
        """Pieces that together own each of the tile's points once, with the rows of the points they own."""
        rows, xyz = self._around(tile, np.zeros(2), self._reach)
        own = (rows >= self.tiles.edges[tile]) & (rows < self.tiles.edges[tile + 1])
        yield from self._quartered(rows, xyz, own, 0)

    def random(self, tile: int, rng: np.random.Generator) -> Scan:
        """A window centred on one of the tile's points or, if it has a size of its own, on any of the survey's."""
        edges, side = self.tiles.edges, self.settings.training_window
        point = rng.integers(edges[-1]) if side else rng.integers(edges[tile], edges[tile + 1])
        tile = int(np.searchsorted(edges, point, side="right")) - 1
        rows, xyz = self._around(tile, self.tiles.xyz[point, :2], side / 2 if side else self._reach)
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
        tiles, found = self.tiles, []
        for east, north in product(range(-2, 3), repeat=2):
            shift = np.array([*(self.settings.tile * np.array([east, north]) - centre), 0], np.float32)
            key = tiles.keys[tile] + east * EAST + north
            other = min(int(np.searchsorted(tiles.keys, key)), len(tiles.keys) - 1)
            if tiles.keys[other] == key and np.abs(shift).max() <= reach + self.settings.tile / 2:
                xyz = tiles.xyz[tiles.edges[other] : tiles.edges[other + 1]] + shift
                inside = np.flatnonzero(_distance(xyz) <= reach)
                found.append((inside + tiles.edges[other], xyz[inside]))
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
        lift = 0 if self.settings.above_terrain else _GROUND_HEIGHT - np.quantile(xyz[:, 2], _GROUND_QUANTILE)
        attributes = dict(zip(self.attributes, self.tiles.attributes[rows].T, strict=True))
        return Scan.of(xyz + np.array([0, 0, lift], np.float32), self.tiles.labels[rows], **attributes)


def _distance(xyz: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.maximum(np.abs(xyz[:, 0]), np.abs(xyz[:, 1]))
