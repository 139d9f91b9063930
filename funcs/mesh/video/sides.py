"""Left and right through a clip. A keypoint model that cannot make out a face swaps them, often for seconds."""

import numpy as np

from models.mesh.keypoints import HIPS, KEYPOINTS, MIRRORED, SHOULDERS

_UPPER, _LOWER, _LEGS = [*range(HIPS.start), 21, 22], [*range(HIPS.start, 21)], [*range(HIPS.stop, 21)]
FULL_WIDTHS = np.array([0.18, 0.09])  # of shoulders and hips, in body sizes, from which someone is seen square on
FACINGS = np.linspace(0, np.pi, 13)  # radians from facing the camera, to either side
FASTEST_TURN = np.radians(900)  # a second
# Costs of a facing: for each radian turned; and for each second of a wrong width, or of the model saying otherwise.
TURN_COST, WIDTH_COST, VOTE_COST = 1, 200, 4
# Costs of a labelling, in body sizes a frame: of overruling the model, and of going against the facing.
SWAP_COST, FACING_COST = 0.03, 0.2
LONGEST_LINK = 0.15  # seconds


def _cheapest_path(own: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """(T,) states, by Viterbi's algorithm, from their costs (T, S) and those of steps (T - 1, to, from)."""
    costs, origins = own[0], []
    for arriving, step in zip(own[1:], steps, strict=True):
        origins.append((costs + step).argmin(1))
        costs = (costs + step).min(1) + arriving
    path = [int(costs.argmin())]
    for origin in reversed(origins):
        path.append(origin[path[-1]])
    return np.array(path[::-1])


def _widths(points: np.ndarray) -> np.ndarray:
    """(T, 2): of shoulders and hips across the torso, from 1 when facing the camera to -1 when facing away."""
    down = points[:, HIPS].mean(1) - points[:, SHOULDERS].mean(1)
    across = np.stack([down[:, 1], -down[:, 0]], 1) / np.linalg.norm(down, axis=1, keepdims=True).clip(1e-6)
    spans = points[:, [SHOULDERS.start, HIPS.start]] - points[:, [SHOULDERS.start + 1, HIPS.start + 1]]
    return ((spans * across[:, None]).sum(2) / FULL_WIDTHS).clip(-1, 1)


def _facing(times: np.ndarray, widths: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """(T,): the true width. To turn round, a person must pass through a side view; else the model's majority holds."""
    sizes, signs = np.abs(widths @ [0.7, 0.3]), np.sign(widths @ [0.7, 0.3])
    cosines, durations = np.cos(FACINGS), np.gradient(times).clip(max=0.2) * scores**2
    against = (-signs[:, None] * cosines).clip(0) * sizes[:, None]
    own = WIDTH_COST * (sizes[:, None] - np.abs(cosines)) ** 2 + VOTE_COST * against
    turns = np.abs(FACINGS[:, None] - FACINGS)
    excess = (turns - FASTEST_TURN * np.diff(times)[:, None, None]).clip(0)
    return cosines[_cheapest_path(own * durations[:, None], TURN_COST * turns + 30 * excess)]


def true_sides(times: np.ndarray, pixels: np.ndarray, sizes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """(T, 23): for each frame, the order of keypoints that undoes a mix-up of the upper body, the lower or the legs."""
    order = np.tile(np.arange(KEYPOINTS), (len(times), 1))
    if len(times) < 3:
        return order
    centred = (pixels - pixels.mean(1, keepdims=True)) / sizes[:, None, None]
    widths, linked = _widths(centred), np.diff(times) < LONGEST_LINK
    agreements = FACING_COST * _facing(times, widths, scores) * widths.T
    for group, agreement in zip((_UPPER, _LOWER, _LEGS), (*agreements, np.zeros(len(times))), strict=True):
        points, twins = np.take_along_axis(centred, order[..., None], 1), [MIRRORED[index] for index in group]
        stay, switch = (
            np.linalg.norm(points[1:, labels] - points[:-1, group], axis=-1).mean(1) * linked
            for labels in (group, twins)
        )
        own = np.stack([-agreement, agreement + SWAP_COST * min(1, 10 * np.median(np.diff(times)))], 1)
        swap = _cheapest_path(own, np.array([[stay, switch], [switch, stay]]).transpose(2, 0, 1))
        order[:, group] = np.where(swap[:, None], order[:, twins], order[:, group])
    return order
