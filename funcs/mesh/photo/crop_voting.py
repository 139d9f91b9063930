"""Judging what BlazePose saw in one crop, and merging several such looks at a person."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import expit

from funcs.mesh.photo.crops import Picture
from models.mesh.keypoints import (
    COCO_KEYPOINTS,
    FACE,
    HIPS,
    KEYPOINTS,
    LIMBS,
    MIRRORED,
    SHOULDERS,
    Keypoints,
    Silhouette,
)

BOX_SLACK, AGREEMENT = 0.06, 0.09  # of the box's long side: how far out a joint may lie; how close two looks agree
TEMPERATURE = 0.4  # a look whose merit is lower by this weighs e times less
LEAST_PEAK, FULL_PEAK = 0.15, 0.8  # joints with such peaks are almost never, and almost always, right
GUESSED_LEG = 0.2  # below this confidence, the lifter's idea of a leg or hand is better than the model's


@dataclass
class Look:
    pixels: np.ndarray  # (23, 2)
    peaks: np.ndarray  # (23,): the heatmaps' heights there
    depths: np.ndarray  # (12,): the limb joints' metres beyond the hips
    crop: np.ndarray  # (2, 2): the one that the model asks for
    silhouette: Silhouette | None = None
    visibilities: np.ndarray = field(default_factory=lambda: np.ones(KEYPOINTS))  # the chance of not being hidden
    drift: float = 0  # how far that is from the crop that it got
    merit: float = 0  # the log odds of a limb joint being right
    score: float = 0  # the chance of that for the joints in the box, which is fair to people who are cut off


def _in_box(pixels: np.ndarray, box: np.ndarray, picture: Picture) -> np.ndarray:
    """(23,) in 0..1."""
    outside = np.maximum(box[:2] - pixels, pixels - box[2:]).clip(0) / (BOX_SLACK * (box[2:] - box[:2]).max())
    return np.exp(-np.square(outside).sum(1)) * picture.holds(pixels)


def _drift(given: np.ndarray, asked: np.ndarray) -> float:
    """The shift in radii, plus the log of the zoom, plus half the turn in radians."""
    (centre, top), (new_centre, new_top) = (crop @ np.array([1, 1j]) for crop in (given, asked))
    change = np.log((new_top - new_centre) / (top - centre) + 1e-9)
    return float(abs(new_centre - centre) / abs(top - centre) + abs(change.real) + abs(change.imag) / 2)


def judged(look: Look, crop: np.ndarray, box: np.ndarray, picture: Picture) -> Look:
    """A right answer has high peaks inside the box, fills it, and asks for the crop that it was given.

    The weights are a logistic regression's, rounded. The model's own presence score adds nothing to them.
    """
    inside, sides, drift = _in_box(look.pixels, box, picture), box[2:] - box[:2], _drift(crop, look.crop)
    held, slack, filled = look.pixels[inside > 0.3], BOX_SLACK * sides.max(), 0
    if len(held) > 1:
        spans = np.minimum(held.max(0) + slack, box[2:]) - np.maximum(held.min(0) - slack, box[:2])
        filled = (spans.clip(0) / sides).prod()
    torso = look.pixels[HIPS].mean(0) - look.pixels[SHOULDERS].mean(0)
    upright, peaks = torso[1] / (np.linalg.norm(torso) + 1e-6), look.peaks * inside
    rest = 1.5 * peaks[FACE].mean() + 0.75 * filled + 0.2 * upright - min(drift, 1.5) - 3.5
    score = expit(rest + 4.4 * peaks[LIMBS].sum() / max(inside[LIMBS].sum(), 3))
    # A collapsed or runaway crop would be of no use for a next look.
    usable = 0.1 < np.linalg.norm(look.crop[1] - look.crop[0]) / sides.max() < 5
    # Without credit for the joints below the picture, a whole body squeezed into a portrait would win.
    cut_off = picture.cuts_off(box) * (look.pixels[LIMBS, 1] > picture.image.height).mean()
    merit = float(rest + 4.4 * peaks[LIMBS].mean() + 4 * cut_off * peaks[: SHOULDERS.stop].mean())
    return replace(look, crop=look.crop if usable else crop, drift=drift, merit=merit, score=float(score))


def merged(looks: Sequence[Look], box: np.ndarray, picture: Picture) -> Keypoints:
    """Each joint goes where most looks put it, weighed by their merit and their peaks."""
    best, reach = max(looks, key=lambda look: look.merit), AGREEMENT * (box[2:] - box[:2]).max()
    votes = np.exp((np.array([look.merit for look in looks]) - best.merit) / TEMPERATURE)
    pixels, peaks = np.array([look.pixels for look in looks]), np.array([look.peaks for look in looks])

    def closeness(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * np.square((first - second) / reach).sum(-1))

    # Looks that differ only on which way the person faces settle that first, or both wrists could land on one arm.
    same, swapped = (closeness(sides, best.pixels)[:, LIMBS].mean(1) for sides in (pixels, pixels[:, MIRRORED]))
    turned = swapped > same + 0.1
    if (votes * swapped)[turned].sum() > (votes * same)[~turned].sum():
        turned = ~turned
    pixels[turned], peaks[turned] = pixels[turned][:, MIRRORED], peaks[turned][:, MIRRORED]

    weights = votes[:, None] * (peaks + 1e-3)
    support = closeness(pixels[:, None], pixels) * weights  # (candidate, supporter, joint)
    chosen = np.take_along_axis(support, support.sum(1).argmax(0)[None, None], 0)[0]
    shares = chosen / chosen.sum(0)
    points = (shares[..., None] * pixels).sum(0)
    confidences = (((shares * peaks).sum(0) - LEAST_PEAK) / (FULL_PEAK - LEAST_PEAK)).clip(0.05, 1)
    confidences *= np.sqrt(chosen.sum(0) / weights.sum(0)) * _in_box(points, box, picture)

    confidences[HIPS.stop :] *= confidences[HIPS.stop :] > GUESSED_LEG

    likeness = closeness(pixels, points)[:, :COCO_KEYPOINTS].mean(1) * ~turned
    trust = votes * likeness**2 + 1e-12
    outlined = [(like, look.silhouette) for like, look in zip(likeness, looks, strict=True) if look.silhouette]
    like, silhouette = max(outlined, key=lambda pair: pair[0], default=(0, None))
    return Keypoints(
        pixels=points,
        confidences=np.where(confidences < 0.02, 0, confidences),
        score=float(np.average([look.score for look in looks], weights=votes**2)),
        visibilities=np.average([look.visibilities for look in looks], axis=0, weights=votes),
        depths=np.average([look.depths for look in looks], axis=0, weights=trust),
        silhouette=silhouette if like > 0.7 else None,
        crop=best.crop,
    )
