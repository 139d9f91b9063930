"""From a video's frames to each person's smoothed motion. Only one frame's pixels are held at a time."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from data.mesh.video import Frame
from funcs.mesh.settings import VideoSettings
from funcs.mesh.video.smoothing import smooth_motion
from funcs.mesh.video.tracking import Sighting, Tracker, read_colours
from models.mesh.fit import Placed
from models.mesh.keypoints import KEYPOINTS

SHORTEST_TRACK = 0.15  # seconds; anything briefer is a flicker of the models


class Watcher(Protocol):
    """What a route does with one video. `intrinsics` are those of the frames as it gets them."""

    long_side: int  # to which it wants the frames shrunk

    def sight(self, frame: Frame, tracker: Tracker, intrinsics: np.ndarray) -> list[Sighting]:
        """The people in the next frame."""

    def bodies(self, sightings: list[Sighting], intrinsics: np.ndarray) -> Placed:
        """One body for each of a person's sightings."""


@dataclass
class Motion:
    """One person, in every processed frame from their first sighting to their last."""

    rows: np.ndarray  # (T,): places among the processed frames
    bodies: Placed
    confidences: np.ndarray  # (T,); 0 where they were hidden, and the body is interpolated
    scores: np.ndarray  # (T,): the keypoint model's
    keypoint_confidences: np.ndarray  # (T, 23)


@dataclass
class Scene:
    """A whole video's result."""

    numbers: np.ndarray  # (F,): the processed frames' numbers in the file
    times: np.ndarray  # (F,)
    people: list[Motion]  # in order of appearance; a person's place is their id

    @property
    def frame_time(self) -> float:
        return float(np.median(np.diff(self.times))) if len(self.times) > 1 else 1 / 30


def _motion(sightings: list[Sighting], bodies: Placed, times: np.ndarray, hertz: float) -> Motion:
    rows = np.arange(sightings[0].frame, sightings[-1].frame + 1)
    seen = np.array([sighting.frame for sighting in sightings]) - rows[0]
    confidences, scores, points = np.zeros(len(rows)), np.zeros(len(rows)), np.zeros((len(rows), KEYPOINTS))
    for row, sighting in zip(seen, sightings, strict=True):
        confidences[row], scores[row] = sighting.confidence, sighting.keypoints.score
        points[row] = sighting.keypoints.confidences
    return Motion(rows, smooth_motion(times[rows], seen, bodies, scores[seen] ** 2, hertz), confidences, scores, points)


def watch(frames: Iterable[Frame], watcher: Watcher, intrinsics: np.ndarray, settings: VideoSettings) -> Scene:
    tracker, numbers, times = Tracker(settings.patience), list[int](), list[float]()
    for frame in frames:
        sightings = watcher.sight(frame, tracker, intrinsics)
        for sighting in sightings:
            sighting.frame, sighting.time = len(times), frame.time
            sighting.colours = read_colours(frame.image, sighting.keypoints)
        tracker.update(sightings, frame.time)
        numbers.append(frame.number)
        times.append(frame.time)
    scene = Scene(np.array(numbers), np.array(times), [])
    for track in tracker.tracks:
        if len(track.sightings) >= min(SHORTEST_TRACK / scene.frame_time, len(times) / 2):
            bodies = watcher.bodies(track.sightings, intrinsics)
            scene.people.append(_motion(track.sightings, bodies, scene.times, settings.smoothing))
    return scene
