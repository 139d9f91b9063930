"""A scan in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_RANGE = 2000.0  # metres along any axis; a point farther out is a fault, and would swamp the input statistics
NO_RING = -1
BRIGHTNESS_FIELDS = ("intensity", "red", "green", "blue", "nir")


@dataclass(frozen=True)
class Scan:
    """Points in metres, with z up and the sensor (or the tile's centre) at the origin."""

    xyz: NDArray[np.float32]  # (N, 3)
    attributes: dict[str, NDArray[np.float32]]  # each (N,): intensity and the like, of the order of 1
    labels: NDArray[np.int64]  # (N,) train ids; 0 is ignored
    rings: NDArray[np.int64]  # (N,) the laser, from 0 at the top, or NO_RING

    @classmethod
    def of(cls, xyz: NDArray[Any], labels: Any = 0, rings: Any = NO_RING, **attributes: NDArray[Any]) -> "Scan":
        """Casts each part. A non-finite attribute becomes 0."""
        return cls(
            np.array(xyz, np.float32),
            {name: np.where(np.isfinite(values), values, 0).astype(np.float32) for name, values in attributes.items()},
            np.full(len(xyz), labels, np.int64),
            np.full(len(xyz), rings, np.int64),
        )

    def __len__(self) -> int:
        return len(self.xyz)

    def usable(self) -> NDArray[np.bool_]:
        x, y, z = (np.abs(self.xyz) < MAX_RANGE).T  # false for NaN too
        return x & y & z

    def select(self, rows: NDArray[Any]) -> "Scan":
        """By indices or a mask."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        attributes = {name: values[rows] for name, values in self.attributes.items()}
        return Scan(self.xyz.take(rows, axis=0), attributes, self.labels[rows], self.rings[rows])

    def moved(self, yaw: float = 0.0, scale: Any = 1.0, shift: Any = 0.0) -> "Scan":
        """Turned about z (radians, anticlockwise), then scaled and shifted; those two may be given per axis."""
        cos, sin = np.cos(yaw), np.sin(yaw)
        matrix = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) * scale
        return replace(self, xyz=self.xyz @ matrix.astype(np.float32) + np.asarray(shift, np.float32))

    @property
    def azimuth(self) -> NDArray[np.float32]:
        return np.arctan2(self.xyz[:, 1], self.xyz[:, 0])

    @property
    def radius(self) -> NDArray[np.float32]:
        """Horizontal distance from the sensor."""
        return np.sqrt(self.xyz[:, 0] ** 2 + self.xyz[:, 1] ** 2)

    @property
    def range(self) -> NDArray[np.float32]:
        return np.sqrt(np.einsum("nd,nd->n", self.xyz, self.xyz))

    @property
    def inclination(self) -> NDArray[np.float32]:
        """Degrees above the horizon."""
        return np.degrees(np.arctan2(self.xyz[:, 2], self.radius))


def join(scans: Sequence[Scan]) -> Scan:
    return Scan(
        np.concatenate([scan.xyz for scan in scans]),
        {name: np.concatenate([scan.attributes[name] for scan in scans]) for name in scans[0].attributes},
        np.concatenate([scan.labels for scan in scans]),
        np.concatenate([scan.rings for scan in scans]),
    )


class Piece(NamedTuple):
    """What the network sees at once. Only the points `own` are scored or written; the others are their context."""

    scan: Scan
    own: NDArray[np.bool_]


class Case(NamedTuple):
    """One evaluation sample: a whole scan, or a survey's tile in one or more pieces."""

    name: str
    pieces: list[Piece]

    @classmethod
    def whole(cls, name: str, scan: Scan) -> "Case":
        return cls(name, [Piece(scan, np.ones(len(scan), bool))])
