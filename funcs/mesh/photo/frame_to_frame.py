"""mesh/photo on a video: each person's crop comes from their last frame, and the detector runs only now and then."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from data.mesh.video import Frame
from funcs.mesh.lifter.lifting import lift_and_fit
from funcs.mesh.metrics import overlaps
from funcs.mesh.photo.crops import Picture
from funcs.mesh.photo.pipeline import PhotoPipeline, can_be_fitted
from funcs.mesh.settings import VideoSettings
from funcs.mesh.video.tracking import Sighting, Tracker
from models.mesh.fit import Placed
from models.mesh.keypoints import SURE_SCORE, Keypoints, are_one_person

KEPT_SCORE = 0.3  # below this a followed person is lost
SEARCH_EVERY = 0.05  # seconds between looks for a lost person
FITTED_AT_ONCE = 64


def _distinct(people: list[Keypoints]) -> list[Keypoints]:
    kept: list[Keypoints] = []
    for seen in sorted(people, key=lambda seen: -seen.score):
        if not any(are_one_person(other, seen.pixels) for other in kept):
            kept.append(seen)
    return kept


class PhotoWatcher:
    long_side, mixes_sides = 1280, True

    def __init__(self, pipeline: PhotoPipeline, settings: VideoSettings) -> None:
        self.pipeline, self.settings = pipeline, settings
        self._detected = self._searched = self._last = -np.inf  # times
        self._count = 0

    def _followed(self, picture: Picture, tracker: Tracker, time: float, outline: bool) -> tuple[list[Keypoints], int]:
        """Those who are where they were heading, and how many others were in the last frame."""
        search, people, lost = time - self._searched >= SEARCH_EVERY, [], 0
        self._searched = time if search else self._searched
        for track in tracker.live:
            was_seen, expected = track.sightings[-1].time == self._last, track.expected(time)
            if (was_seen or search) and picture.holds(expected.pixels).any():
                # Mirroring every other frame lets the smoothing average the two.
                seen = self.pipeline.keypoints.follow(
                    picture, expected if was_seen else replace(expected, score=0), self._count % 2 == 1, outline
                )
                if can_be_fitted(seen) and seen.score >= (KEPT_SCORE if was_seen else SURE_SCORE):
                    people.append(seen)
                else:
                    lost += was_seen
        return _distinct(people), lost

    def _checked(self, picture: Picture, followed: list[Keypoints]) -> list[Keypoints]:
        """`followed`, less the faint ones whom the detector does not see, with those whom only it sees."""
        boxes, scores = self.pipeline.boxes(picture.image)
        is_new, kept = np.ones(len(boxes), bool), []
        for seen in followed:
            shared = overlaps(seen.box + 0.07 * seen.size * np.array([-1, -1, 1, 1]), boxes) * is_new
            if seen.score >= SURE_SCORE and shared.max(initial=0) > 0.45:
                is_new[shared.argmax()] = False
            if seen.score >= SURE_SCORE or shared.max(initial=0) > 0.2:
                kept.append(seen)
        found = self.pipeline.people(picture, boxes[is_new], scores[is_new], budgeted=1 if followed else 2)[0]
        return _distinct(kept + [person.keypoints for person in found if person.keypoints.score >= KEPT_SCORE])

    def sight(self, frame: Frame, tracker: Tracker, intrinsics: np.ndarray) -> list[Sighting]:
        picture, waited = Picture(frame.image), (frame.time - self._detected) / max(self.settings.detect_every, 1e-9)
        people, lost = self._followed(picture, tracker, frame.time, outline=waited >= 1)
        if waited >= 1 or (lost and not people and waited >= 0.25):  # the latter may be a cut
            people, self._detected = self._checked(picture, people), frame.time
        self._last, self._count = frame.time, self._count + 1
        # A silhouette is large, so it is turned into a shape at once.
        return [
            Sighting(
                replace(seen, silhouette=None),
                seen.score,
                self.pipeline.fit([seen], intrinsics) if seen.silhouette else None,
            )
            for seen in people
        ]

    def bodies(self, sightings: Sequence[Sighting], intrinsics: np.ndarray) -> Placed:
        people, shaped = [one.keypoints for one in sightings], [one.body for one in sightings if one.body]
        samples = Placed.join(shaped) if shaped else self.pipeline.fit(people[:: -(-len(people) // 16)], intrinsics)
        shape = torch.quantile(samples.shapes, 0.5, dim=0)
        chunks = (people[start : start + FITTED_AT_ONCE] for start in range(0, len(people), FITTED_AT_ONCE))
        parts = (self.pipeline.lifter, self.pipeline.fitter)
        return Placed.join([lift_and_fit(*parts, chunk, intrinsics, shape.expand(len(chunk), -1)) for chunk in chunks])
