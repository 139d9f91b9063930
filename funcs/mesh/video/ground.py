"""Which way is up, and where the floor is, from how people stand. Points are metres from the camera, in steady axes."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from funcs.mesh.video.contacts import SAME_LEVEL, runs
from funcs.mesh.video.edges import upright_length

# Shares of the body's mass at its joints, after Dempster (1955): each segment's is split between its two ends.
_MASSES = np.zeros(24)
_MASSES[[0, 6, 12, 15]] = (0.14, 0.2, 0.1, 0.08)
_MASSES[[1, 2, 4, 5, 7, 8, 16, 17, 18, 19, 20, 21]] = np.repeat([0.06, 0.07, 0.035, 0.043, 0.02, 0.012], 2)
SOLE_JOINTS = [[29, 31], [32, 34]]  # each side's big toe and heel, among the body's 45
LEVEL_PRIOR, TORSO_WEIGHT = 0.02, 0.15  # against the weight of a standing person's whole track
# Standard errors: of up as the people show it, of the floor's slope against that, and in metres of a footstep's height.
UP_ERROR, SLOPE_ERROR, STEP_ERROR = np.radians(5), np.radians(3), 0.04
MOST_STEPS, MOST_WALKERS = 40, 4
ADULT_RANGE = 1.3  # the ratio of the tallest adult to the shortest
EDGE_WEIGHT = 60  # of a radian of upright edges, in squared standard errors


def balance(joints: np.ndarray, feet_seen: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """(3,): one person's vote for up, at most 1 long, from their joints (T, 45, 3) and the cameras' turns (T, 3, 3).

    Someone who does not fall has their centre of mass over their feet, on average, however they lean. Frames in which
    they sit, crouch or lie say nothing of the kind, and without feet there is only the torso to go by.
    """
    centres, feet = _MASSES @ joints[:, :24], joints[:, SOLE_JOINTS].mean(2)
    arms = centres[:, None] - feet
    torsos = joints[:, 12] - joints[:, 0]
    torso_length, up = np.linalg.norm(torsos, axis=1, keepdims=True), -cameras[..., 1]
    torsos -= (torsos * cameras[..., 0]).sum(1, keepdims=True) * cameras[..., 0]  # people lean more than cameras roll
    camera_up = up
    for _ in range(3):
        heights = (arms * up[..., None, :]).sum(2)
        support = np.exp((heights - heights.max(1, keepdims=True)) / 0.08)  # the lower foot bears more of the weight
        standing = (arms * support[..., None]).sum(1) / support.sum(1, keepdims=True)
        reach = np.linalg.norm(standing, axis=1, keepdims=True)
        is_standing = feet_seen[:, None] * ((reach / torso_length - 1.3) / 0.25).clip(0, 1)
        votes = np.stack([standing / reach, torsos / torso_length])
        weights = np.stack([is_standing, TORSO_WEIGHT * (1 - is_standing)])
        # A camera is seldom tilted by more than 60°, so whoever seems to be is lying down.
        vote = (votes * weights * ((votes * camera_up).sum(2, keepdims=True) > 0.5)).sum(0).mean(0)
        up = vote + LEVEL_PRIOR * camera_up.mean(0)
        up /= np.linalg.norm(up)
    return vote


def footsteps(joints: np.ndarray, planted: np.ndarray) -> np.ndarray:
    """(N, 2, 3): the toe and heel of each time that a foot is planted."""
    steps = [joints[run][:, SOLE_JOINTS[side]].mean(0) for side in (0, 1) for run in runs(planted[:, side])]
    return np.reshape(steps, (-1, 2, 3))


def _around(up: np.ndarray, error: float, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors (count², 3) within four standard errors of `up`, and their squared distances in those errors."""
    tilts = np.stack(np.meshgrid(*[np.linspace(-4, 4, count)] * 2), -1).reshape(-1, 2)
    turns = Rotation.from_rotvec(error * tilts @ np.linalg.svd(up[None])[2][1:])
    return turns.apply(up / np.linalg.norm(up)), np.square(tilts).sum(1)


def find_up(
    votes: np.ndarray, camera_up: np.ndarray, walks: Sequence[np.ndarray], edges: Sequence[np.ndarray]
) -> np.ndarray:
    """The people's summed `votes`, tilted if that stands `edges` upright, and again if it levels their `footsteps`.

    A wrong focal length slopes the floor by a few degrees. No such tilt levels a flight of stairs, so those stay.
    """
    up = votes + LEVEL_PRIOR * camera_up
    candidates, costs = _around(up, UP_ERROR / np.sqrt(np.linalg.norm(up).clip(0.25, 1)), 61)
    up = candidates[(costs - EDGE_WEIGHT * upright_length(edges, candidates)).argmin()]
    candidates, costs = _around(up, SLOPE_ERROR, 41)
    for steps in (walk[:: -(-len(walk) // MOST_STEPS)] for walk in walks[:MOST_WALKERS] if len(walk)):
        heights = (steps @ candidates.T).min(1)
        costs += np.square((heights[:, None] - heights) / STEP_ERROR).clip(max=4).sum(1).min(0)
    return candidates[costs.argmin()]


def find_floor(joints: np.ndarray, planted: np.ndarray, up: np.ndarray) -> float:
    """The height of the lowest level on which one person's soles rest."""
    heights = (joints[:, SOLE_JOINTS] @ up).min(2)
    heights = heights[planted] if planted.any() else heights.min(1)
    return float(np.median(heights[heights < np.quantile(heights, 0.1) + SAME_LEVEL]))


def shared_floor(floors: np.ndarray, prominences: np.ndarray) -> float:
    """The mean of the prominent adults' own floors.

    Everyone was taken to be of average height, so whoever is shorter was placed too far off, and below the floor.
    """
    highest = floors[prominences >= 0.2 * prominences.max()].max()
    is_adult = np.abs(floors - highest) <= (ADULT_RANGE - 1) * abs(highest)
    return float(np.average(floors[is_adult], weights=prominences[is_adult] ** 2))


def world_axes(up: np.ndarray) -> np.ndarray:
    """(3, 3): to axes with y up, and x as near the first frame's right as can be."""
    return Rotation.align_vectors([[0, 1, 0], [1, 0, 0]], [up, [1, 0, 0]], weights=[np.inf, 1])[0].as_matrix()
