"""How well the views of a point agree, and whether they would agree better with the cloud moved.

Heights above the geoid and above the ellipsoid differ by up to 100 m, and a cloud in one with poses in the other
still lands in the photos. So a sample of points is moved up and down, and looked up in each of its views.
"""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from data.fusion.cameras import Camera, Floats
from data.fusion.relief import Fit, Scores, fit_relief

PROBE_POINTS, PROBE_VIEWS = 4000, 6

# Shares of the viewing distance, in steps that move a point by about a pixel of a thumbnail: from a cloud at a third
# of its true distance from the cameras to one at three times that.
_RATIO = 1.012
_STEPS = 1 - _RATIO ** -np.arange(-96, 97.0)
_IN_PLACE = len(_STEPS) // 2
_NEARBY = 6  # steps, within which the top of a peak is sought
_THUMBNAIL_SIDE = 256
_NO_CLASS = 255
_FEWEST_POINTS = 50
SIGHTING = np.dtype([("point", "u2"), ("slot", "u1"), ("label", "u1", _STEPS.shape), ("texture", "f2", _STEPS.shape)])


class Agreement(NamedTuple):
    """Both measures are 1 for full agreement, 0 for chance, and None where too few points or differences are seen."""

    classes: float | None = None  # Scott's pi of the classes that pairs of views give a point
    texture: float | None = None  # correlation of the fine brightness pattern at a point, between pairs of views
    better_offset: Floats | None = None  # (3,) to add to the cloud, if the views clearly agree better there
    stands_out: bool = False  # no other place on the map comes near the best one
    turn: float | None = None  # degrees by which the cloud fits better than at any offset

    @property
    def is_poor(self) -> bool:
        return self.classes is not None and self.classes < 0.3 and (self.texture or 0) < 0.1


def sightings(
    camera: Camera, pixels: NDArray[np.uint8], labels: NDArray[Any], xyz: Floats, distance: float
) -> NDArray[np.void]:
    """What a photo and its (h, w) `labels` show at each point, at each trial height. `point` and `slot` stay unset."""
    found = np.zeros(len(xyz), SIGHTING)
    hit = camera.project((xyz[:, None] + np.outer(_STEPS * distance, [0, 0, 1])).reshape(-1, 3))
    x, y, at = hit.u / camera.lens.width, hit.v / camera.lens.height, np.divmod(hit.rows, len(_STEPS))
    found["label"], found["texture"] = _NO_CLASS, np.nan
    if len(x):
        found["label"][at] = labels[(y * labels.shape[0]).astype(int), (x * labels.shape[1]).astype(int)]
        texture = _texture(pixels)
        positions = [y * texture.shape[0] - 0.5, x * texture.shape[1] - 0.5]
        found["texture"][at] = ndimage.map_coordinates(texture, positions, order=1, mode="nearest")
    return found


def _texture(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Band-passed and of even contrast, so that neither exposure nor a few strong edges decide."""
    small = Image.fromarray(pixels).convert("L").reduce(max(round(max(pixels.shape) / _THUMBNAIL_SIDE), 1))
    grey = np.asarray(small, np.float32)
    detail = ndimage.gaussian_filter(grey, 1) - ndimage.gaussian_filter(grey, 4)
    return detail / np.sqrt(ndimage.gaussian_filter(detail**2, 8) + 1)


def measure_agreement(found: NDArray[np.void], probes: Floats, distance: float, relief: Floats | None) -> Agreement:
    """From all photos' `sightings` of the `probes`. `relief` is the whole cloud, if it is seen from above."""
    shape = (PROBE_VIEWS, len(_STEPS), len(probes))
    labels, texture = np.full(shape, _NO_CLASS, np.uint8), np.full(shape, np.nan, np.float32)
    labels[found["slot"], :, found["point"]] = found["label"]
    texture[found["slot"], :, found["point"]] = found["texture"]
    with np.errstate(invalid="ignore", divide="ignore"):
        curves = [
            (_class_agreement(labels), ((labels != _NO_CLASS).sum(0) > 1).sum(1)),
            (_correlation(texture), (np.isfinite(texture).sum(0) > 1).sum(1)),
        ]
    here = [
        round(float(curve[_IN_PLACE]), 3) if points[_IN_PLACE] >= _FEWEST_POINTS else np.nan for curve, points in curves
    ]
    classes, brightness = (value if np.isfinite(value) else None for value in here)
    height, is_better = _best_height(curves)
    fit = Fit()
    if relief is not None and height is not None:
        fit = fit_relief(relief, probes, distance, height * distance, _probe_scores(labels, texture, distance))
    if height is not None and is_better and (fit.offset is None or not fit.stands_out):
        fit = Fit(np.array([0, 0, height * distance]), fit.stands_out)  # first, since other photos see the probes there
    return Agreement(classes, brightness, *fit)


def _best_height(curves: list[tuple[Floats, NDArray[np.intp]]]) -> tuple[float | None, bool]:
    """The step at which the views agree best, if they agree anywhere, and whether that is clearly better than none."""
    for curve, points in reversed(curves):  # texture has the sharper peak, where the photos have any
        # Less three standard errors, so that a height at which few points are left in view cannot win by chance.
        sure = np.where((points >= _FEWEST_POINTS) & np.isfinite(curve), curve - 3 / np.sqrt(points.clip(min=1)), -1)
        if sure.max() > 0.1:
            # Along a street, only far points stay in view of a large move, and they agree at any height.
            lead = (sure - np.median(sure[sure > -1])) * np.sqrt(points / points.max())
            near = np.where(np.abs(np.arange(len(sure)) - np.where(sure > -1, lead, -1).argmax()) <= _NEARBY, sure, -1)
            best = int(np.median(np.flatnonzero(near >= near.max() - 0.005)))
            here = np.nan_to_num(curve[_IN_PLACE])
            # Where views differ little at any height, a small gain may still halve their disagreement.
            is_halved = curve[best] > here + 0.05 and 1 - curve[best] < (1 - here) / 2
            is_better = abs(best - _IN_PLACE) > 1 and (sure[best] > here + 0.05 or is_halved)
            return _peak(curve, best), is_better
    return None, False


def _probe_scores(labels: NDArray[np.uint8], texture: NDArray[np.float32], distance: float) -> Scores:
    """How alike each probe's views are in class and look, at any height, above that probe's mean over the heights."""
    alike, pairs = np.zeros((2, *labels.shape[1:]), np.float32)
    for first, second in combinations(range(len(labels)), 2):
        a, b = texture[first], texture[second]
        both = np.isfinite(a) & np.isfinite(b)
        alike += np.where(both, 2 * a * b / (a * a + b * b + 0.3) + (labels[first] == labels[second]), 0)
        pairs += both
    alike /= pairs.clip(min=1)
    table = np.where(pairs > 0, alike - alike.sum(0) / (pairs > 0).sum(0, dtype=np.float32).clip(min=1), 0)
    table = np.pad(table, ((1, 2), (0, 0)))  # for heights that were not tried

    def scores(rises: NDArray[np.float32], some: slice) -> NDArray[np.float32]:
        steps = np.log((1 - rises / np.float32(distance)).clip(min=1e-3)) / np.float32(-np.log(_RATIO))
        place = (steps + _IN_PLACE + 1).clip(0, len(_STEPS) + 1)
        below = place.astype(np.int32)
        cells = below * table.shape[1] + np.arange(table.shape[1], dtype=np.int32)[some]
        low, high = table.take(cells), table.take(cells + table.shape[1])
        return low + (high - low) * (place % 1)

    return scores


def _peak(curve: Floats, best: int) -> float:
    """The step at the top of a parabola through the best three."""
    before, top, after = np.pad(curve, 1, constant_values=np.nan)[best : best + 3]
    bend = 2 * top - before - after
    shift = np.clip((after - before) / (2 * bend), -1, 1) if bend > 0 else 0
    return float(np.interp(best + shift, np.arange(len(_STEPS)), _STEPS))


def _class_agreement(labels: NDArray[np.uint8]) -> Floats:
    """For each height, from (views, heights, points)."""
    same, counts = np.zeros(len(_STEPS)), np.zeros(len(_STEPS) * 256)
    cells = labels + 256 * np.arange(len(_STEPS))[:, None]
    for first, second in combinations(range(len(labels)), 2):
        both = (labels[first] != _NO_CLASS) & (labels[second] != _NO_CLASS)
        same += (both & (labels[first] == labels[second])).sum(1)
        counts += sum(np.bincount(cells[view][both], minlength=len(counts)) for view in (first, second))
    votes = counts.reshape(len(_STEPS), -1)
    chance = np.square(votes / votes.sum(1, keepdims=True)).sum(1)
    return np.where(chance < 0.95, (2 * same / votes.sum(1) - chance) / (1 - chance), np.nan)


def _correlation(texture: NDArray[np.float32]) -> Floats:
    """For each height, over all pairs of views of a point, from (views, heights, points)."""
    views, sums, squares = np.isfinite(texture).sum(0), np.nansum(texture, 0), np.nansum(texture**2, 0)
    pairs, others = (views * (views - 1)).sum(1), (views - 1).clip(min=0)
    mean = (others * sums).sum(1) / pairs
    variance = (others * squares).sum(1) / pairs - mean**2
    return np.where(variance > 0.01, ((sums**2 - squares).sum(1) / pairs - mean**2) / variance, np.nan)
