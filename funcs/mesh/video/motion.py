"""One person's motion, as their frames' own fits give it, with all that the fit of the whole clip needs to know."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from funcs.mesh.video.contacts import planted
from funcs.mesh.video.optical_flow import directions
from funcs.mesh.video.smoothing import smooth, smooth_motion
from funcs.mesh.video.steadying import mostly, steadied
from funcs.mesh.video.tracking import Sighting
from funcs.mesh.video.watching import Footage, Watcher
from models.mesh.body import Body
from models.mesh.clip_fit import Evidence
from models.mesh.fit import Placed
from models.mesh.keypoints import FEET, to_rays
from models.mesh.rest_pose import rested, unseen_bones
from models.mesh.stature import with_height

SETTLING = 1.5  # hertz, at which a limb goes to rest once it is out of sight
ROWS_AT_ONCE = 512


@dataclass
class Motion:
    """One person, in every processed frame from their first sighting to their last."""

    rows: np.ndarray  # (T,): places among the processed frames
    bodies: Placed  # in camera space
    prior: Placed  # their frames' own fits, smoothed
    seen: Evidence
    confidences: np.ndarray  # (T,); 0 where they were hidden, and the body is interpolated
    scores: np.ndarray  # (T,): the keypoint model's
    resting: np.ndarray  # (T, 4, 2): how far each limb's bones are at rest
    prominence: float  # their squared size in the picture, summed over the frames
    contacts: np.ndarray  # (T, 2) bool: the left and right foot bear on something
    is_measured: bool = False  # the user gave their height

    def joints(self, body: Body) -> np.ndarray:
        """(T, 45, 3), in the frame that `seen.cameras` lead to."""
        parts = (self.bodies[start : start + ROWS_AT_ONCE] for start in range(0, len(self.rows), ROWS_AT_ONCE))
        joints = torch.cat([body.joints(one.rotations, one.shapes) + one.translations[:, None] for one in parts])
        return joints.numpy() @ self.seen.cameras[..., :3].mT + self.seen.cameras[:, None, :, 3]

    def rested(self, body: Body, bodies: Placed, up: np.ndarray, shares: np.ndarray) -> Placed:
        down = torch.tensor(-up @ self.seen.cameras[..., :3]).float()
        return replace(bodies, rotations=rested(body, bodies.rotations, torch.tensor(shares).float(), down))

    def resize(self, body: Body, metres: float) -> None:
        self.bodies, self.prior = with_height(body, self.bodies, metres), with_height(body, self.prior, metres)


def _planted_feet(
    pixels: np.ndarray, flows: np.ndarray, seen: Evidence, intrinsics: np.ndarray, at: Placed
) -> np.ndarray:
    turns, distances = seen.cameras[..., :3], at.translations.norm(dim=1).numpy()[:, None, None]
    now = directions(pixels, intrinsics) @ turns.mT
    moves = (now - directions(pixels - flows, intrinsics) @ np.roll(turns, 1, 0).mT) * distances
    now *= np.median(distances)
    is_seen = mostly(seen.times, seen.confidences[:, FEET].max(2) > 0, 0.15)
    feet = []
    for side, points in enumerate(FEET):
        places = smooth(seen.times, now[:, points[0]], seen.confidences[:, points[0]] + 0.01, 4, outlier=0.05)
        feet.append(planted(seen.times, moves[:, points], places, is_seen[:, side]))
    return np.stack(feet, 1)


def first_motion(sightings: Sequence[Sighting], footage: Footage, watcher: Watcher, hertz: float) -> Motion:
    sightings = steadied(sightings, footage, hertz) if watcher.mixes_sides else sightings
    rows = np.arange(sightings[0].frame, sightings[-1].frame + 1)
    shown = np.array([one.frame for one in sightings]) - rows[0]
    times, turns = footage.times[rows], footage.cameras[rows]

    def column(values: Sequence[float | np.ndarray], missing: float = 0) -> np.ndarray:
        filled = np.full((len(rows), *np.shape(values[0])), missing, float)
        filled[shown] = values
        return filled

    people, intrinsics = [one.keypoints for one in sightings], footage.intrinsics
    pixels, scores = column([seen.pixels for seen in people]), column([seen.score for seen in people])
    prior = smooth_motion(times, turns, shown, watcher.bodies(sightings, intrinsics), scores[shown] ** 2, hertz)
    rays, confidences = to_rays(pixels, intrinsics), column([seen.confidences for seen in people])
    seen = Evidence(times, rays, confidences, np.pad(turns, [(0, 0), (0, 0), (0, 1)]), np.zeros((len(rows), 2), bool))
    seen.planted = _planted_feet(pixels, column([one.flows for one in sightings], np.nan), seen, intrinsics, prior)

    unseen = mostly(times[shown], unseen_bones(confidences[shown])).reshape(len(shown), -1)
    resting = np.stack([np.interp(times, times[shown], bone) for bone in unseen.T], 1)
    resting = smooth(times, resting, np.ones(len(rows)), SETTLING).clip(0, 1).reshape(-1, 4, 2)
    prominence, sure = sum(seen.size**2 for seen in people), column([one.confidence for one in sightings])
    return Motion(rows, prior, prior, seen, sure, scores, resting, prominence, np.zeros((len(rows), 2), bool))
