"""Fitting one person's whole clip at once: `Fitter`'s terms in each frame, and terms on their motion in the world.

Keypoints accelerate little, a planted foot stays put, and soles rest on the floor. Each of these ties a frame to the
next two at most, so a Gauss–Newton step is one banded Cholesky solve. The shape is held.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from roma import rotvec_to_rotmat
from scipy.linalg import solveh_banded

from models.mesh.body import BONES, SHAPES
from models.mesh.fit import NEAREST_ROOT, SURE_ERROR, Fitter, Placed, standard_errors
from models.mesh.keypoints import FEET, KEYPOINTS, SOLES

# A planted foot's standard speed in m/s, in each step. Stiff from the start, it would outrun the linearisation.
SLIPS = (0.2, 0.05, 0.015, 0.005, 0.004, 0.004)
ON_FLOOR, FLAT, UNDER_FLOOR = 0.01, 0.06, 0.015  # metres of play: the lower of heel and toe, the other, and any point
MOST_TURN, MOST_SHIFT, DAMPING = 0.4, 0.5, 10.0  # in one step: radians, and metres
WINDOW, LOOKAHEAD = 360, 60  # frames that are solved together, which bounds memory; the last are solved again
_FREE_BONES = [bone for bone in range(BONES) if bone not in (10, 11, 22, 23)]  # toes and fingers are not seen
_FREE = [
    *(3 * bone + axis for bone in _FREE_BONES for axis in range(3)),
    *range(3 * BONES + SHAPES, 3 * BONES + SHAPES + 3),
]


@dataclass
class Evidence:
    """What is known of one person in T frames."""

    times: np.ndarray  # (T,) seconds
    rays: np.ndarray  # (T, 23, 2): x/z and y/z
    confidences: np.ndarray  # (T, 23)
    cameras: np.ndarray  # (T, 3, 4): from camera space to a frame that stands still
    planted: np.ndarray  # (T, 2) bool: each foot has not moved since the last frame
    on_floor: np.ndarray | None = None  # (T, 2) bool; given only if that frame is the world, and its floor theirs

    def __getitem__(self, frames: slice) -> "Evidence":
        return replace(self, **{name: rows[frames] for name, rows in vars(self).items() if rows is not None})


def acceleration_bands(times: np.ndarray, hertz: float) -> np.ndarray:
    """(3, T): the diagonal and lower bands of a penalty that, against data of weight 1, halves movement at `hertz`."""
    bands = np.zeros((3, len(times)))
    if len(times) < 3 or not hertz:
        return bands
    before, after = np.diff(times)[:-1], np.diff(times)[1:]
    # Each row of `stencil` is the acceleration at one time, from its three values, times the root of its duration.
    stencil = np.stack([1 / before, -1 / before - 1 / after, 1 / after]) * np.sqrt(2 / (before + after))
    for band in range(3):
        for first in range(3 - band):
            bands[band, first : first + len(before)] += stencil[first] * stencil[first + band]
    return bands / ((2 * np.pi * hertz) ** 4 * np.median(np.diff(times)))


def _motion_bands(seen: Evidence, hertz: float, slip: float) -> np.ndarray:
    """(3, T, 23, 1): the same for each keypoint, with the penalty on a planted foot's speed."""
    bands = np.repeat(acceleration_bands(seen.times, hertz)[..., None], KEYPOINTS, 2) / SURE_ERROR**2
    holds = np.zeros((len(seen.times) - 1, KEYPOINTS))
    holds[:, FEET] = (seen.planted[1:] / (slip * np.diff(seen.times)[:, None]) ** 2)[..., None]
    bands[0, 1:] += holds
    bands[0, :-1] += holds
    bands[1, :-1] -= holds
    return bands[..., None]


def _floor_weights(heights: np.ndarray, on_floor: np.ndarray) -> np.ndarray:
    """(T, 23), on the squares of the keypoints' `heights` over the soles' place."""
    weights, soles = np.zeros_like(heights), heights[:, SOLES]
    plays = np.where(soles == soles.min(2, keepdims=True), ON_FLOOR, FLAT)
    weights[:, SOLES] = np.maximum(on_floor[..., None] / plays**2, (soles < 0) / UNDER_FLOOR**2)
    return weights


def _solve(blocks: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """`blocks` (T, 4, n, n) hold each frame's diagonal block, the two below it, and zeros."""
    frames, _, size, _ = blocks.shape
    rows, columns = np.arange(3 * size), np.arange(size)[:, None]
    banded = blocks.reshape(frames, -1, size)[:, rows + columns, columns].reshape(frames * size, -1).T
    solved = solveh_banded(
        banded[: frames * size], -gradient.ravel(), overwrite_ab=True, lower=True, check_finite=False
    )
    return solved.reshape(frames, size)


def _fit_window(fitter: Fitter, state: Placed, prior: Placed, seen: Evidence, hertz: float, pinned: int) -> Placed:
    """The first `pinned` frames stay as they are."""
    rays, errors = torch.tensor(seen.rays).float(), standard_errors(torch.tensor(seen.confidences).float())
    frames, size, turns = len(rays), len(_FREE), seen.cameras[..., :3]
    for slip in SLIPS:
        terms = fitter.linearise(state, prior, rays, errors)
        points = terms.points.double().numpy() @ turns.mT + seen.cameras[:, None, :, 3]
        moves = turns[:, None] @ terms.jacobian[..., _FREE].double().numpy()  # (T, 23, 3, n)
        bands = np.repeat(_motion_bands(seen, hertz, slip), 3, 3)
        pulls = bands[0] * points
        for band in (1, 2):
            pulls[:-band] += bands[band, :-band] * points[band:]
            pulls[band:] += bands[band, :-band] * points[:-band]
        if seen.on_floor is not None:
            heights = points[..., 1] - fitter.sole_height
            weights = _floor_weights(heights, seen.on_floor)
            bands[0, ..., 1] += weights
            pulls[..., 1] += weights * heights

        moves, blocks = moves.reshape(frames, -1, size), np.zeros((frames, 4, size, size))
        for band in range(min(3, frames)):
            earlier = slice(frames - band)
            blocks[earlier, band] = moves[band:].mT @ (bands[band].reshape(frames, -1, 1) * moves)[earlier]
        blocks[:, 0] += terms.matrix[:, _FREE][..., _FREE].numpy() + DAMPING * np.eye(size)
        blocks[:pinned, 0] += 1e15 * np.eye(size)
        gradient = terms.gradient[:, _FREE].numpy() + (pulls.reshape(frames, 1, -1) @ moves)[:, 0]
        step = torch.from_numpy(_solve(blocks, gradient)).float()

        turn = torch.zeros(frames, BONES, 3)
        turn[:, _FREE_BONES] = step[:, :-3].view(frames, -1, 3).clamp(-MOST_TURN, MOST_TURN)
        translations = state.translations + step[:, -3:].clamp(-MOST_SHIFT, MOST_SHIFT)
        translations[:, 2].clamp_(min=NEAREST_ROOT)
        state = Placed(state.rotations @ rotvec_to_rotmat(turn), state.shapes, translations)
    return state


def fit_clip(fitter: Fitter, start: Placed, prior: Placed, seen: Evidence, hertz: float) -> Placed:
    """From `start`, with poses held near `prior`'s. Sure keypoints' movement at `hertz` is halved."""
    state, first = Placed.join([start]), 0
    while True:
        window = slice(first, first + WINDOW)
        fitted = _fit_window(fitter, state[window], prior[window], seen[window], hertz, pinned=2 * bool(first))
        state.rotations[window], state.translations[window] = fitted.rotations, fitted.translations
        if window.stop >= len(seen.times):
            return state
        first = window.stop - LOOKAHEAD
