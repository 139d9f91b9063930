"""One pass over a clip's frames: who is where, and how the camera turns. Only two frames' pixels are held at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from data.mesh.video import Frame
from funcs.mesh.video.edges import find_edges
from funcs.mesh.video.optical_flow import CameraTracker, earlier_feet
from funcs.mesh.video.tracking import Sighting, Tracker, read_colours
from models.mesh.fit import Placed

SHORTEST_TRACK = 0.15  # seconds; anything briefer is a flicker of the models
EDGES_EVERY = 1.0  # seconds
STILL_CAMERA = np.radians(0.15)  # a camera that never turns by more is on a tripod


class Watcher(Protocol):
    """What a route does with one clip. `intrinsics` are those of the frames as it gets them."""

    long_side: int  # to which it wants the frames shrunk
    mixes_sides: bool  # whether its keypoints' left and right need checking

    def sight(self, frame: Frame, tracker: Tracker, intrinsics: np.ndarray) -> list[Sighting]:
        """The people in the next frame."""

    def bodies(self, sightings: Sequence[Sighting], intrinsics: np.ndarray) -> Placed:
        """One body for each of a person's sightings."""


@dataclass
class Footage:
    """What was seen in the F processed frames."""

    numbers: np.ndarray  # (F,): their numbers in the file
    times: np.ndarray  # (F,)
    intrinsics: np.ndarray  # (3, 3), of the sightings' pixels
    cameras: np.ndarray  # (F, 3, 3): from each frame's camera space to the first's, which are the steady axes
    edges: dict[int, np.ndarray]  # those of some frames, as `find_edges` gives them
    cuts: list[int]  # the frames that begin another shot: the background was lost, and nobody was followed across
    tracks: list[list[Sighting]]  # in order of appearance; a person's place is their id

    @property
    def frame_time(self) -> float:
        return float(np.median(np.diff(self.times))) if len(self.times) > 1 else 1 / 30


def watch(frames: Iterable[Frame], watcher: Watcher, intrinsics: np.ndarray, patience: float) -> Footage:
    tracker, camera, numbers, times, previous = Tracker(patience), CameraTracker(intrinsics), [], list[float](), None
    edges: dict[int, np.ndarray] = {}
    for frame in frames:
        sightings, grey = watcher.sight(frame, tracker, intrinsics), frame.image.convert("L")
        people = [sighting.keypoints for sighting in sightings]
        camera.update(grey, people)
        if not edges or frame.time >= times[next(reversed(edges))] + EDGES_EVERY:
            edges[len(times)] = find_edges(grey, people, intrinsics)
        pixels = np.asarray(grey)
        for sighting in sightings:
            sighting.frame, sighting.time = len(times), frame.time
            sighting.colours = read_colours(frame.image, sighting.keypoints)
            if previous is not None:
                sighting.flows = sighting.keypoints.pixels - earlier_feet(previous, pixels, sighting.keypoints)
        tracker.update(sightings, frame.time)
        numbers.append(frame.number)
        times.append(frame.time)
        previous = pixels

    cameras = np.array(camera.rotations)
    if (np.trace(cameras, axis1=1, axis2=2) > 1 + 2 * np.cos(STILL_CAMERA)).all():
        cameras[:] = np.eye(3)
    footage = Footage(np.array(numbers), np.array(times), intrinsics, cameras, edges, [], [])
    fewest = min(SHORTEST_TRACK / footage.frame_time, len(times) / 2)
    footage.tracks = [track.sightings for track in tracker.tracks if len(track.sightings) >= fewest]
    footage.cuts = [n for n in camera.breaks if not any(one[0].frame < n <= one[-1].frame for one in footage.tracks)]
    return footage
