"""One person's keypoints through a clip, made consistent before a body is fitted to them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from funcs.mesh.video.optical_flow import directions
from funcs.mesh.video.sides import true_sides
from funcs.mesh.video.smoothing import smooth
from funcs.mesh.video.tracking import Sighting
from funcs.mesh.video.watching import Footage
from models.mesh.keypoints import KEYPOINTS, LIMBS, Keypoints, hidden_legs

GLIMPSE = 0.6  # seconds either way, over most of which legs must be seen to count


def mostly(times: np.ndarray, flags: np.ndarray, reach: float = GLIMPSE) -> np.ndarray:
    """Whether `flags` (T, ...) hold in over half the frames within `reach` seconds."""
    first, stop = np.searchsorted(times, times - reach), np.searchsorted(times, times + reach, "right")
    counts = np.concatenate([np.zeros_like(flags[:1], int), flags.cumsum(0)])
    return (stop - first < 2 * (counts[stop] - counts[first]).T).T


def steadied(sightings: Sequence[Sighting], footage: Footage, hertz: float) -> list[Sighting]:
    """With mix-ups of left and right undone, hidden legs dropped, and stray points drawn back to their paths."""
    times, people = np.array([one.time for one in sightings]), [one.keypoints for one in sightings]
    pixels, sizes = np.array([seen.pixels for seen in people]), np.array([seen.size for seen in people])
    order = true_sides(times, pixels, sizes, np.array([seen.score for seen in people]))
    rows = np.arange(len(times))[:, None]
    confidences = np.array([seen.confidences for seen in people])[rows, order]
    depths = np.array([seen.depths_or_flat for seen in people])[rows, order[:, LIMBS] - LIMBS.start]
    visibilities = np.array([seen.visibilities for seen in people])[rows, order]
    confidences *= ~mostly(times, hidden_legs(confidences, visibilities))

    cameras, intrinsics = footage.cameras[[one.frame for one in sightings]], footage.intrinsics
    rays = directions(pixels[rows, order], intrinsics) @ cameras.mT
    for point in range(KEYPOINTS):
        trust = confidences[:, point] ** 2 + 0.01
        rays[:, point] = smooth(times, rays[:, point], trust, 1.5 * hertz, outlier=0.05 * sizes / intrinsics[0, 0])
    pixels = rays @ cameras @ intrinsics.T
    pixels = pixels[..., :2] / pixels[..., 2:].clip(0.01)
    # Both flicker, and the pose would follow. A model that mistook the facing direction also misjudged depth.
    depths = smooth(times, depths, np.where(order[:, LIMBS.start] == LIMBS.start, 1, 0.1), hertz / 2)
    confidences = smooth(times, confidences, np.ones(len(times)), hertz / 2).clip(0.01, 1) * (confidences > 0)
    return [
        replace(one, keypoints=Keypoints(points, sure, one.keypoints.score, beyond), flows=one.flows[sides])
        for one, points, sure, beyond, sides in zip(sightings, pixels, confidences, depths, order, strict=True)
    ]
