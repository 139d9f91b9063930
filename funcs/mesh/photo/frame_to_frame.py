"""mesh/photo on a video: each person's crop comes from their last frame, and the detector runs only now and then."""

from dataclasses import replace

import numpy as np
import torch

from data.mesh.video import Frame
from funcs.mesh.photo.crops import Picture
from funcs.mesh.photo.pipeline import PhotoPipeline, can_be_fitted, overlaps
from funcs.mesh.settings import VideoSettings
from funcs.mesh.video.smoothing import smooth, true_sides
from funcs.mesh.video.tracking import Sighting, Tracker
from models.mesh.fit import Placed
from models.mesh.keypoints import KEYPOINTS, LIMBS, SURE_SCORE, Keypoints, are_one_person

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
    long_side = 1280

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

    def _steadied(self, sightings: list[Sighting]) -> list[Keypoints]:
        """With brief mix-ups of left and right undone, and stray points drawn back to their paths."""
        times, people = np.array([one.time for one in sightings]), [one.keypoints for one in sightings]
        pixels, sizes = np.array([seen.pixels for seen in people]), np.array([seen.size for seen in people])
        order, rows = true_sides(times, pixels, sizes), np.arange(len(times))[:, None]
        pixels, confidences = pixels[rows, order], np.array([seen.confidences for seen in people])[rows, order]
        depths = np.array([seen.depths_or_flat for seen in people])[rows, order[:, LIMBS] - LIMBS.start]
        if hertz := self.settings.smoothing:
            for point in range(KEYPOINTS):
                trust = confidences[:, point] ** 2 + 0.01
                pixels[:, point] = smooth(times, pixels[:, point], trust, 1.5 * hertz, outlier=0.05 * sizes)
            # Both flicker, and the pose would follow. A model that mistook the facing direction also misjudged depth.
            depths = smooth(times, depths, np.where(order[:, LIMBS.start] == LIMBS.start, 1, 0.1), hertz / 2)
            confidences = smooth(times, confidences, np.ones(len(times)), hertz / 2).clip(0.01, 1) * (confidences > 0)
        return [
            Keypoints(points, sure, seen.score, beyond)
            for points, sure, seen, beyond in zip(pixels, confidences, people, depths, strict=True)
        ]

    def bodies(self, sightings: list[Sighting], intrinsics: np.ndarray) -> Placed:
        people, shaped = self._steadied(sightings), [one.body for one in sightings if one.body]
        samples = Placed.join(shaped) if shaped else self.pipeline.fit(people[:: -(-len(people) // 16)], intrinsics)
        shape = torch.quantile(samples.shapes, 0.5, dim=0)
        chunks = (people[start : start + FITTED_AT_ONCE] for start in range(0, len(people), FITTED_AT_ONCE))
        return Placed.join([self.pipeline.fit(chunk, intrinsics, shape.expand(len(chunk), -1)) for chunk in chunks])
