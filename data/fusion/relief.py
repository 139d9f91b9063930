"""Where a cloud's relief fits the photos best: shifted sideways, or turned.

Flat ground looks the same from every camera wherever the cloud lies, so only roofs, crowns and slopes can tell. Each
probe keeps its place on the map, and takes the height that the shifted cloud has there. On flat ground every shift then
scores exactly the same, however well or badly that ground is textured.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from data.fusion.cameras import Floats

# Shares of the viewing distance.
_REACH, _COARSE_STEP, _HEIGHT_STEP, _FINEST_CELL = 0.5, 0.025, 0.012, 0.004
_SMALLEST_SHIFT = 0.01
_MAX_CELLS = 2**22
_SMALLEST_GAIN = 0.01  # of the mean score, which is about 1 where views agree
_SURE = 3.5  # standard errors of that gain
_RIVAL = 0.6  # of the best shift's lead over a typical one

Scores = Callable[[NDArray[np.float32], slice], NDArray[np.float32]]  # (..., probes) rises -> how well the views agree


class Fit(NamedTuple):
    offset: Floats | None = None  # (3,), to add to the cloud; None if no sideways shift is clearly better
    stands_out: bool = False  # the best place, moved or not, has no rival
    turn: float | None = None  # degrees about z by which the cloud fits clearly better, and better than shifted


class _Surface:
    """The highest point of each cell. An empty cell, or a place outside, takes the nearest one's."""

    def __init__(self, xyz: Floats, low: Floats, high: Floats, finest: float) -> None:
        area = max(float((high - low).prod()), finest**2)
        self._corner, self.cell = low, max(1.2 * math.sqrt(area / len(xyz)), math.sqrt(area / _MAX_CELLS), finest)
        self._base = float(xyz[0, 2])
        top = np.full(((high - low) / self.cell + 1).astype(int), -np.inf, np.float32)
        for start in range(0, len(xyz), 2**20):
            part = xyz[start : start + 2**20]
            part = part[((part[:, :2] >= low) & (part[:, :2] <= high)).all(axis=1)]
            np.maximum.at(top, tuple(((part[:, :2] - low) / self.cell).astype(int).T), part[:, 2] - self._base)
        self._top = top[
            tuple(ndimage.distance_transform_edt(np.isinf(top), return_distances=False, return_indices=True))
        ]

    def rises(self, probes: Floats, shifts: Floats) -> NDArray[np.float32]:
        """(shifts, probes): how far above each probe the surface lies, once it is moved by each (x, y)."""
        i, j = (
            ((probes[:, axis] - self._corner[axis] - shifts[:, axis, None]) / self.cell).astype(int).clip(0, side - 1)
            for axis, side in enumerate(self._top.shape)
        )
        return self._top[i, j] - (probes[:, 2] - self._base).astype(np.float32)


class _Search:
    def __init__(self, xyz: Floats, probes: Floats, distance: float, height: float, scores: Scores) -> None:
        self._probes, self._height, self._scores = probes, height, scores
        self.step, self._lift = _COARSE_STEP * distance, _HEIGHT_STEP * distance
        low = np.maximum(probes[:, :2].min(0) - _REACH * distance, xyz[:, :2].min(0))
        high = np.minimum(probes[:, :2].max(0) + _REACH * distance, xyz[:, :2].max(0))
        self.surface = _Surface(xyz, low, high, _FINEST_CELL * distance)
        self._unmoved = self.surface.rises(probes, np.zeros((1, 2)))

    def coarse(self, side: int, angle: float = 0, lifts: Sequence[int] = (-1, 0, 1)) -> tuple[Floats, Floats]:
        """On a quarter of the probes. The others test the winner, which may have won by chance."""
        return self._tried(_grid(side) * self.step, angle, self._lift * np.array(lifts), slice(None, None, 4))

    def refined(self, shift: Floats, angle: float, *spacings: float) -> tuple[Floats, NDArray[np.float32]]:
        """The best offset near `shift`, and each probe's score there."""
        for spacing in spacings:
            shifts = shift + _grid(2 * bool(spacing)) * spacing * self.step
            means, offsets = self._tried(shifts, angle, self._lift * np.linspace(-2, 2, 9), slice(None))
            offset = offsets[means.argmax()]
            shift = offset[:2]
        rises = self.surface.rises(self._turned_back(angle), shift[None])[0]
        return offset, self._scores(rises + np.float32(offset[2]), slice(None))

    def _tried(self, shifts: Floats, angle: float, lifts: Floats, some: slice) -> tuple[Floats, Floats]:
        """Each shift's mean score at its best height, and the offset. On a slope, that height goes with the shift."""
        rises = self.surface.rises(self._turned_back(angle)[some], shifts)
        level = self._height + np.median(self._unmoved[:, some] - rises, axis=1, keepdims=True)
        found = np.array([self._scores(rises + (level + lift).astype(np.float32), some).mean(axis=1) for lift in lifts])
        return found.max(axis=0), np.column_stack([shifts, level[:, 0] + lifts[found.argmax(axis=0)]])

    def _turned_back(self, angle: float) -> Floats:
        middle, cos, sin = self._probes.mean(axis=0), math.cos(angle), math.sin(angle)
        return (self._probes - middle) @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]).T + middle


def fit_relief(xyz: Floats, probes: Floats, distance: float, height: float, scores: Scores) -> Fit:
    """`height` is the best offset without a sideways shift, and `distance` that from the probes to the cameras."""
    search, side = _Search(xyz, probes, distance, height, scores), round(_REACH / _COARSE_STEP)
    own = scores(np.full(len(probes), height, np.float32), slice(None))  # a sparse cloud's surface is too rough
    here = max(search.refined(np.zeros(2), 0, 0)[1], own, key=np.mean)

    means, offsets = search.coarse(side)
    offset, shifted = search.refined(offsets[means.argmax(), :2], 0, 1 / 3, 1 / 9, 1 / 27)
    landscape = means.reshape(2 * side + 1, -1) - np.median(means)
    peaks = np.sort(landscape[landscape == ndimage.maximum_filter(landscape, 5, mode="nearest")])
    is_far = np.hypot(*offset[:2]) > max(_SMALLEST_SHIFT * distance, search.surface.cell)
    fit = Fit(offset if is_far and _beats(shifted, here) else None, not (peaks[:-1] >= _RIVAL * peaks[-1]).any())

    # Each step of the angle moves a typical probe by a step of the shifts.
    steps = np.array([*range(-side, 0), *range(1, side + 1)])
    angles = steps * search.step / max(float(np.linalg.norm(probes[:, :2].std(axis=0))), search.step)
    trials = [(angle, *search.coarse(3, angle, [0])) for angle in angles]
    angle, means, offsets = max(trials, key=lambda trial: trial[1].max())
    turned = search.refined(offsets[means.argmax(), :2], angle, 1 / 3)[1]
    is_turned = _beats(turned, here) and turned.mean() > shifted.mean() + _SMALLEST_GAIN
    return fit._replace(turn=math.degrees(angle)) if is_turned else fit


def _beats(scores: NDArray[np.float32], others: NDArray[np.float32]) -> bool:
    gains = scores - others
    return bool(gains.mean() > max(_SMALLEST_GAIN, _SURE * gains.std() / math.sqrt(len(gains))))


def _grid(side: int) -> Floats:
    """(N, 2) whole numbers from -side to side."""
    return np.mgrid[-side : side + 1, -side : side + 1].reshape(2, -1).T.astype(float)
