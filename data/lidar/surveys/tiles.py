"""A survey's points, sorted into the square tiles of a grid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

EAST = 2**32  # a square's key is column * EAST + row
_DENSITY_SQUARE = 5.0  # metres
_PER_POINT = ("xyz", "attributes", "labels", "file_rows")


def cell_keys(xy: NDArray[Any], cell: float) -> NDArray[np.int64]:
    """One number for each square of side `cell`. Keys sort by x, then y."""
    return np.floor(xy[:, 0] / cell).astype(np.int64) * EAST + np.floor(xy[:, 1] / cell).astype(np.int64)


def cell_centres(keys: NDArray[np.int64], cell: float) -> NDArray[np.float64]:
    """(n, 3), at height 0."""
    columns = (keys + EAST // 2) // EAST
    return cell * np.stack([columns + 0.5, keys - columns * EAST + 0.5, np.zeros(len(keys))], axis=1)


def square_counts(xy: NDArray[Any], weights: NDArray[Any] | None = None) -> NDArray[np.float64]:
    """Points per square metre in each occupied square. Gaps and edges hardly move their median."""
    squares = np.unique(cell_keys(xy - xy.min(axis=0), _DENSITY_SQUARE), return_inverse=True)[1]
    return np.bincount(squares, weights) / _DENSITY_SQUARE**2


@dataclass(frozen=True)
class Tiles:
    """Positions are relative to their own tile, so float32 holds them at any extent."""

    side: float  # metres
    xyz: NDArray[np.float32]  # (N, 3) metres; x and y from the tile's centre
    attributes: NDArray[np.float32]  # (N, A)
    labels: NDArray[np.int32]  # (N,) raw ids
    file_rows: NDArray[np.int64]  # (N,) each point's place in the file, or -1 if it is a neighbouring file's
    keys: NDArray[np.int64]  # (T,) sorted
    edges: NDArray[np.int64]  # (T + 1,) tile t holds the points edges[t]:edges[t + 1]

    @classmethod
    def of(cls, side: float, keys: NDArray[np.int64], rows: NDArray[np.int64], *per_point: NDArray[Any]) -> "Tiles":
        """These `rows` of `keys` and of the four arrays with a value for each point, in order within each tile."""
        rows = rows[np.argsort(keys[rows], kind="stable")]
        keys = keys[rows]
        starts = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))
        xyz, attributes, labels, file_rows = (values[rows] for values in per_point)
        return cls(side, xyz, attributes, labels, file_rows, keys[starts], np.append(starts, len(rows)))

    @classmethod
    def joined(cls, parts: Sequence["Tiles"]) -> "Tiles":
        if len(parts) == 1:
            return parts[0]
        keys = np.concatenate([np.repeat(part.keys, np.diff(part.edges)) for part in parts])
        arrays = (np.concatenate([getattr(part, name) for part in parts]) for name in _PER_POINT)
        return cls.of(parts[0].side, keys, np.arange(len(keys)), *arrays)

    def save(self, folder: Path) -> None:
        for name in (*_PER_POINT, "keys", "edges"):
            np.save(folder / f"{name}.npy", getattr(self, name))

    @classmethod
    def open(cls, folder: Path, side: float) -> "Tiles":
        return cls(side, *(np.load(folder / f"{name}.npy", mmap_mode="r") for name in (*_PER_POINT, "keys", "edges")))

    def __iter__(self) -> Iterator[tuple[slice, NDArray[np.float64]]]:
        """Each tile's rows, and their positions in the survey's own frame."""
        for span, centre in zip(pairwise(self.edges), cell_centres(self.keys, self.side), strict=True):
            yield slice(*span), self.xyz[slice(*span)] + centre

    def positions(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        return self.xyz[rows] + cell_centres(self.keys[np.searchsorted(self.edges, rows, side="right") - 1], self.side)

    def select(self, kept: NDArray[np.bool_]) -> "Tiles":
        keys = np.repeat(self.keys, np.diff(self.edges))
        return self.of(self.side, keys, np.flatnonzero(kept), *(getattr(self, name) for name in _PER_POINT))

    def inside(self, low: NDArray[Any], high: NDArray[Any]) -> NDArray[np.bool_]:
        """Whether each point's x and y lie in the box."""
        found = np.empty(len(self.xyz), bool)
        for span, xyz in self:
            found[span] = (
                (xyz[:, 0] >= low[0]) & (xyz[:, 0] <= high[0]) & (xyz[:, 1] >= low[1]) & (xyz[:, 1] <= high[1])
            )
        return found

    def from_corner(self, corner: NDArray[np.float64], part: tuple[float, float]) -> "Tiles":
        """The points between two quantiles of x, on a grid that starts at `corner`."""
        xyz, keys, east = np.empty_like(self.xyz), np.empty(len(self.xyz), np.int64), np.empty(len(self.xyz))
        for span, places in self:
            places[:, :2] = (places[:, :2] - corner[:2]).round(5)
            keys[span], east[span] = cell_keys(places, self.side), places[:, 0]
            xyz[span] = places - cell_centres(keys[span], self.side)
        low, high = np.quantile(east, part) if len(east) else (0, 0)
        rows = np.flatnonzero((east >= low) & ((east < high) | (part[1] == 1)))
        rows = rows[np.argsort(self.file_rows[rows])]
        return self.of(self.side, keys, rows, xyz, self.attributes, self.labels, self.file_rows)

    def as_context(self) -> "Tiles":
        return replace(self, file_rows=np.broadcast_to(-1, self.file_rows.shape))

    def density(self) -> float:
        """Points per square metre."""
        spans = list(pairwise(self.edges))[:: len(self.keys) // 200 + 1]
        return float(np.median(np.concatenate([square_counts(self.xyz[start:stop, :2]) for start, stop in spans])))
