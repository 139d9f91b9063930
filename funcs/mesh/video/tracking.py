"""Who is who from frame to frame, by where they were heading and by the colours of their clothes."""

from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment

from funcs.mesh.metrics import overlaps
from models.mesh.fit import Placed
from models.mesh.keypoints import HIPS, KEYPOINTS, LIMBS, MIRRORED, SHOULDERS, Keypoints

# Places along lines between keypoints where colours are read: the torso, upper arms, thighs and shins, and the face.
_PARTS = (((5, 12), (6, 11)), ((5, 7), (6, 8)), ((11, 13), (12, 14)), ((13, 15), (14, 16)), ((3, 4), (1, 2)))
_PART_WEIGHTS = np.array([3, 1, 2, 1, 0.5])
_ALONG = np.linspace(0.2, 0.8, 7)[:, None]

REACH, SPEED = 0.3, 1.2  # a person lies within REACH + SPEED × seconds unseen of where expected, in body sizes
MOST_COLOUR_CHANGE, MOST_SIZE_CHANGE = 60.0, 0.7  # in levels of 255; as a log
STILL, MOMENT = 0.06, 0.1  # body sizes and seconds: within both, new colours are a change of light, not of person
MEMORY = 1.0  # seconds over which colours and size are averaged
HEADING = 0.4  # seconds over which speed is measured


@dataclass
class Sighting:
    """One person in one frame."""

    keypoints: Keypoints
    confidence: float
    body: Placed | None = None  # where the route already has one
    frame: int = 0  # its place among the processed frames
    time: float = 0.0
    colours: np.ndarray = field(default_factory=lambda: np.full((len(_PARTS), 3), np.nan))
    flows: np.ndarray = field(default_factory=lambda: np.full((KEYPOINTS, 2), np.nan))  # pixels since the last frame


def read_colours(image: Image.Image, keypoints: Keypoints) -> np.ndarray:
    """(parts, 3): each part's median colour, or NaN where it is not seen."""
    colours = np.full((len(_PARTS), 3), np.nan)
    for part, lines in enumerate(_PARTS):
        ends = [keypoints.pixels[list(line)] for line in lines if keypoints.confidences[list(line)].min() > 0.2]
        places = [place for start, stop in ends for place in (start + _ALONG * (stop - start)).astype(int).tolist()]
        if values := [image.getpixel((x, y)) for x, y in places if 0 <= x < image.width and 0 <= y < image.height]:
            colours[part] = np.median(np.array(values), axis=0)
    return colours


def _colour_change(first: np.ndarray, second: np.ndarray) -> float:
    changes = np.abs(first - second).mean(1)
    known = np.isfinite(changes)
    return float(np.average(changes[known], weights=_PART_WEIGHTS[known])) if known.any() else MOST_COLOUR_CHANGE / 2


class Track:
    def __init__(self, first: Sighting) -> None:
        self.sightings, self.colours, self.size = [first], first.colours, first.keypoints.size

    def add(self, sighting: Sighting, in_the_clear: bool) -> None:
        """Colours are learnt only `in_the_clear`, lest a person take on those of whoever passes in front."""
        share = max(1 / (len(self.sightings) + 1), 1 - np.exp((self.sightings[-1].time - sighting.time) / MEMORY))
        if in_the_clear:
            blended = self.colours + share * np.nan_to_num(sighting.colours - self.colours)
            self.colours = np.where(np.isnan(blended), sighting.colours, blended)
        self.size += min(1, 4 * share) * (sighting.keypoints.size - self.size)
        self.sightings.append(sighting)

    def expected(self, time: float) -> Keypoints:
        last = self.sightings[-1]
        earlier = next((s for s in reversed(self.sightings) if last.time - s.time >= HEADING), self.sightings[0])
        moved = (last.keypoints.pixels - earlier.keypoints.pixels)[np.r_[SHOULDERS, HIPS]].mean(0)
        shift = moved / max(last.time - earlier.time, HEADING / 4) * min(time - last.time, 2 * HEADING)
        crop = last.keypoints.crop
        return replace(
            last.keypoints, pixels=last.keypoints.pixels + shift, crop=None if crop is None else crop + shift
        )

    def cost(self, sighting: Sighting, expected: Keypoints) -> float:
        """Infinite when this cannot be the same person. Left and right may be mixed up in either."""
        sides = np.stack([expected.pixels, expected.pixels[MIRRORED]])
        distance = np.linalg.norm(sighting.keypoints.pixels - sides, axis=2)[:, LIMBS].mean(1).min() / self.size
        unseen = abs(sighting.time - self.sightings[-1].time)
        recoloured = _colour_change(self.colours, sighting.colours) / MOST_COLOUR_CHANGE
        shares = (
            distance / (REACH + SPEED * unseen),
            min(recoloured, 0.99) if distance < STILL and unseen <= MOMENT else recoloured,
            abs(np.log(sighting.keypoints.size / self.size)) / MOST_SIZE_CHANGE,
        )
        return shares[0] + 1.5 * shares[1] + 0.5 * shares[2] + 0.1 * unseen if max(shares) < 1 else np.inf


class Tracker:
    def __init__(self, patience: float) -> None:
        """A person who is unseen for `patience` seconds gets a new track if they return."""
        self.patience = patience
        self.tracks: list[Track] = []
        self.live: list[Track] = []

    def update(self, sightings: list[Sighting], time: float) -> None:
        """Give each of one frame's sightings to a track, old or new."""
        expected = [track.expected(time) for track in self.live]
        costs = np.array([[t.cost(s, e) for t, e in zip(self.live, expected, strict=True)] for s in sightings])
        costs = costs.reshape(len(sightings), len(self.live))
        # Leaving a pair unmatched costs little more than a poor match, so that nobody is displaced to make room.
        pairs = zip(*linear_sum_assignment(costs.clip(max=2)), strict=True)
        owners = {row: self.live[column] for row, column in pairs if np.isfinite(costs[row, column])}
        boxes = np.array([sighting.keypoints.box for sighting in sightings])
        for row, sighting in enumerate(sightings):
            if row in owners:
                owners[row].add(sighting, not overlaps(boxes[row], np.delete(boxes, row, 0)).any())
            else:
                self.tracks.append(Track(sighting))
                self.live.append(self.tracks[-1])
        self.live = [track for track in self.live if time - track.sightings[-1].time <= self.patience]
