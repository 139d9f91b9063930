"""One file of a survey as the network takes it: with a margin of its neighbours' points, levelled and normalised."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data.lidar.scan import BRIGHTNESS_FIELDS
from data.lidar.surveys.cells import CELL, Cells, summarise
from data.lidar.surveys.files import SurveyFile
from data.lidar.surveys.neighbours import CORRECTION_REACH, Box, Index, block_window, by_block, grown, meet, seen_with
from data.lidar.surveys.settings import SurveySettings
from data.lidar.surveys.terrain import Block, Terrain
from data.lidar.surveys.tiles import Tiles, cell_centres
from engines.errors import InputError, warn

_SPARE_BYTES = 32 << 20
_SAME_SCALE = 4  # files whose mean brightness differs by more store it in other units


class Recent:
    """What the last file needed, and as much of what earlier ones needed as fits a budget."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}  # the most recently used last
        self._used: set[Hashable] = set()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        self._values[key] = self._values.pop(key) if key in self._values else make()
        self._used.add(key)
        return self._values[key]

    def trim(self, spare_bytes: float) -> None:
        for key in [key for key in reversed(self._values) if key not in self._used]:
            if (spare_bytes := spare_bytes - _size(self._values[key])) < 0:
                del self._values[key]
        self._used = set()


def _size(value: Any) -> int:
    parts = vars(value).values() if isinstance(value, Tiles) else value if isinstance(value, tuple) else ()
    return getattr(value, "nbytes", 0) + sum(map(_size, parts))


class _Summary(NamedTuple):
    """What a file's neighbours need of it, however far away they are."""

    stamp: Hashable
    box: Box
    cells: Cells  # sorted by x
    centres: NDArray[np.float64]  # (T, 3) of its tiles
    sums: NDArray[np.float64]  # (T, 1 + A) their points, and the sum of each attribute

    @property
    def means(self) -> NDArray[np.float64]:
        return self.sums[:, 1:].sum(axis=0) / self.sums[:, 0].sum()


@dataclass(frozen=True)
class _Source:
    """A file, which is read when something of it is first asked for."""

    open: Callable[[], SurveyFile]
    stamp: Hashable
    attributes: Sequence[str]
    labelled: bool = False

    @cached_property
    def tiles(self) -> Tiles:
        return self.open().read_tiles(self.attributes, self.labelled)

    def summary(self) -> _Summary | None:
        tiles = self.tiles
        if not len(tiles.keys):
            return None
        parts = [(summarise(xyz), xyz[:, :2].min(axis=0), xyz[:, :2].max(axis=0)) for _, xyz in tiles]
        cells, lows, highs = zip(*parts, strict=True)
        box, joined = np.array([np.min(lows, axis=0), np.max(highs, axis=0)]), np.concatenate(cells)
        sums = np.column_stack([np.diff(tiles.edges), np.add.reduceat(tiles.attributes, tiles.edges[:-1], dtype=float)])
        joined = joined[np.argsort(joined["xyz"][:, 0], kind="stable")]
        return _Summary(self.stamp, box, joined, cell_centres(tiles.keys, tiles.side), sums)

    def rim(self, box: Box, settings: SurveySettings) -> Tiles:
        """The points that a neighbour's windows can reach."""
        return self.tiles.select(~self.tiles.inside(*grown(box, -settings.tile - settings.overlap - CORRECTION_REACH)))


class SurveyReader:
    """Keeps a little of the files that it has read, since the next one usually has the same neighbours."""

    def __init__(self, settings: SurveySettings, attributes: Sequence[str]) -> None:
        self._settings, self._attributes = settings, attributes
        self._summaries, self._rims, self._blocks = Recent(), Recent(), Recent()

    def read(self, file: SurveyFile, neighbours: Sequence[Path] = (), labelled: bool = False) -> tuple[Tiles, Terrain]:
        file.require(*self._attributes)
        if labelled:
            file.require_labels()
        tiles, summaries = self._gather(file, neighbours, labelled)
        self._summaries.trim(_SPARE_BYTES + 20 * file.header.point_count)
        self._rims.trim(_SPARE_BYTES)
        self._blocks.trim(_SPARE_BYTES)
        terrain = Terrain(cache(partial(self._block, summaries)))
        if self._settings.above_terrain and summaries:
            terrain.level(tiles)
        return tiles, terrain

    def _gather(self, file: SurveyFile, neighbours: Sequence[Path], labelled: bool) -> tuple[Tiles, list[_Summary]]:
        """The neighbours come first, so that only one whole file is in memory at a time."""
        seen = seen_with(file.box, self._settings)
        found = {path: read for path in neighbours if (read := self._read_neighbour(file, path, seen))}
        own = _Source(lambda: file, file.stamp(file.las_path), self._attributes, labelled)
        if (summary := self._summaries.get(own.stamp, own.summary)) is None:
            return own.tiles, []
        if found:
            self._rims.get(own.stamp, partial(own.rim, summary.box, self._settings))
        found[file.path] = summary, own.tiles
        # In one order whichever file is read, so that a tile which several share is the same for each.
        summaries, parts = zip(*(found[path] for path in sorted(found)), strict=True)
        for summary, part in zip(summaries, parts, strict=True):
            if part is not None:
                self._normalise(part, summary, summaries)
        return Tiles.joined([part for part in parts if part is not None]), list(summaries)

    def _read_neighbour(self, of: SurveyFile, path: Path, seen: Box) -> tuple[_Summary, Tiles | None] | None:
        try:
            source = _Source(partial(of.neighbour, path), of.stamp(path), self._attributes)
            if not (summary := self._summaries.get(source.stamp, source.summary)):
                return None
            if not meet(summary.box, seen):
                return summary, None
            rim = self._rims.get(source.stamp, partial(source.rim, summary.box, self._settings))
        except (InputError, FileNotFoundError) as error:
            warn(f"{of.path.name} was read without one of its neighbours. {error}")
            return None
        return summary, rim.select(rim.inside(*seen)).as_context()

    def _block(self, summaries: Sequence[_Summary], index: Index) -> Block:
        window = block_window(index)
        near = [summary for summary in summaries if meet(summary.box, window)]

        def make() -> Block:
            strips = [s.cells[slice(*np.searchsorted(s.cells["xyz"][:, 0], window[:, 0]))] for s in near]
            cells = np.concatenate([np.empty(0, CELL), *strips])
            cells = cells[(cells["xyz"][:, 1] >= window[0, 1]) & (cells["xyz"][:, 1] < window[1, 1])]
            return Block.of(cells if len(cells) else summaries[0].cells[:1])  # only strays lie here

        return self._blocks.get((index, *(summary.stamp for summary in near)), make)

    def _normalise(self, tiles: Tiles, own: _Summary, summaries: Sequence[_Summary]) -> None:
        """Vendors store 8, 12 or 16 uncalibrated bits, so only the ratio to the local mean carries over."""
        for column in (column for column, name in enumerate(self._attributes) if name in BRIGHTNESS_FIELDS):
            mean = abs(own.means[column])
            kin = [s for s in summaries if mean / _SAME_SCALE <= abs(s.means[column]) <= mean * _SAME_SCALE] or [own]
            centres, sums = np.concatenate([s.centres for s in kin]), np.concatenate([s.sums for s in kin])
            for index, members in by_block(cell_centres(tiles.keys, tiles.side)):
                total = sums[meet(centres[:, None, :2].repeat(2, axis=1), block_window(index))].sum(axis=0)
                for tile in members:
                    values = tiles.attributes[tiles.edges[tile] : tiles.edges[tile + 1], column]
                    values[:] = np.tanh(values / max(2 * total[1 + column] / total[0], 1e-9))
