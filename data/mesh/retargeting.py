"""A BVH skeleton's motion as poses of our body.

Each of our bones follows the whole rotation of one source joint, times a constant that makes up for the two rest
poses. Knees and elbows become pure hinges, about the axes on which the clip itself bends them.
"""

import re
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from data.mesh.bvh import Motion
from engines.errors import InputError, warn
from models.mesh.body import BONES, PARENTS

# What rigs call a joint, best first: "Shoulder" is the collar bone where there is also an "Arm", and "Leg" the shin.
_NAMES = {
    "hip": ("upleg", "upperleg", "thigh", "thighbend", "femur", "hip"),
    "knee": ("knee", "lowerleg", "lowleg", "shin", "calf", "tibia", "leg"),
    "ankle": ("ankle", "foot"),
    "shoulder": ("upperarm", "uparm", "arm", "humerus", "shldr", "shldrbend", "shoulder"),
    "elbow": ("elbow", "forearm", "forearmbend", "lowerarm", "lowarm", "radius"),
    "wrist": ("wrist", "hand"),
}
_LIMBS = {("hip", "knee", "ankle"): (1, 4, 7), ("shoulder", "elbow", "wrist"): (16, 18, 20)}  # the left side's bones
MOST_TORSO_ERROR = 30  # degrees


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def _frame(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Columns: `first`, the part of `second` across it, and their cross product."""
    third = _unit(np.cross(first, second))
    return np.stack([_unit(first), np.cross(third, _unit(first)), third], -1)


def _find(motion: Motion, side: str, part: str, path: Path) -> int:
    plain = [re.sub(r"[^a-z]", "", name.rpartition(":")[2].lower()) for name in motion.names]
    for word in _NAMES[part]:
        pattern = rf"(mixamorig|bip|character|def)?(({side}|{side[0]}){word}|{word}({side}|{side[0]}))"
        if matches := [index for index, name in enumerate(plain) if re.fullmatch(pattern, name)]:
            return matches[0]
    raise InputError(
        f"{path} has no joint that is named like a {side} {part} ({', '.join(_NAMES[part])}, with {side} or "
        f"{side[0]} before or after). Rename that joint, or remove the file."
    )


def _lineage(motion: Motion, joint: int) -> list[int]:
    """From the root down to `joint`."""
    return [] if joint < 0 else [*_lineage(motion, motion.parents[joint]), joint]


def _torso_sources(motion: Motion, hips: list[int], shoulders: list[int]) -> dict[int, int]:
    """Our bone -> the source's joint, for the pelvis, spine, collars, neck and head."""
    pelvis, chest = (max(set(_lineage(motion, a)) & set(_lineage(motion, b))) for a, b in (hips, shoulders))
    spine = [joint for joint in _lineage(motion, chest) if joint > pelvis] or [chest]
    sources = {0: pelvis} | {bone: spine[-(-len(spine) * bone // 9) - 1] for bone in (3, 6, 9)}
    head = next((n for n, name in enumerate(motion.names) if re.search(r"head\d*$", name.lower())), None)
    sources |= {12: chest, 15: chest} if head is None else {12: motion.parents[head], 15: head}
    return sources | {13 + side: motion.parents[shoulders[side]] for side in (0, 1)}


def _limb(motion: Motion, sources: list[int], ours: np.ndarray, hinge: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """(T, 3, 3, 3): the whole rotations of a limb's three bones, whose joints rest at `ours` and bend about `hinge`.

    `guess` is the source's hinge at rest, which decides only if the limb never bends.
    """
    upper, lower = _unit(np.diff(motion.positions[:, sources], axis=1)).transpose(1, 0, 2)
    turns, (our_upper, our_lower) = motion.turns[:, sources], _unit(np.diff(ours, axis=0))
    local_hinge = np.einsum("tji,tj->i", turns[:, 0], np.cross(upper, lower)) / len(upper) + 0.01 * guess
    axes = turns[:, 0] @ local_hinge
    first = _frame(upper, axes) @ _frame(our_upper, hinge).T
    second = _frame(lower, axes) @ _frame(our_lower, hinge).T
    rest_lower = motion.rest[sources[2]] - motion.rest[sources[1]]
    return np.stack([first, second, turns[:, 2] @ _frame(rest_lower, local_hinge) @ _frame(our_lower, hinge).T], 1)


def retarget(motion: Motion, rest_joints: np.ndarray, path: Path) -> np.ndarray:
    """(T, 24, 3) axis-angle, root first, with y up."""
    joints = {part: [_find(motion, side, part, path) for side in ("left", "right")] for part in _NAMES}

    def torso(points: np.ndarray, hips: list[int], shoulders: list[int]) -> np.ndarray:
        up = points[..., shoulders, :].mean(-2) - points[..., hips, :].mean(-2)
        return _frame(points[..., hips[0], :] - points[..., hips[1], :], up)

    their_rest, their_moving = (torso(p, joints["hip"], joints["shoulder"]) for p in (motion.rest, motion.positions))
    to_theirs = their_rest @ torso(rest_joints, [1, 2], [16, 17]).T
    whole = np.zeros((len(motion.turns), BONES, 3, 3))
    for bone, source in _torso_sources(motion, joints["hip"], joints["shoulder"]).items():
        whole[:, bone] = motion.turns[:, source] @ to_theirs
    lean = np.einsum("ti,ti->t", _unit(whole[:, [0, 3, 6, 9]].sum(1)[..., 1]), their_moving[:, :, 1])
    if not np.median(lean) > np.cos(np.radians(MOST_TORSO_ERROR)):
        raise InputError(
            f"{path}: with every angle at 0, its skeleton is not a standing figure. Export it with a T or A pose as "
            "the rest pose."
        )

    for parts, left_bones in _LIMBS.items():
        for side in (0, 1):
            bones, sources = [bone + side for bone in left_bones], [joints[part][side] for part in parts]
            ours, their_upper = rest_joints[bones], _unit(motion.rest[sources[1]] - motion.rest[sources[0]])
            is_leg = parts[0] == "hip"
            hinge = np.array([1.0, 0, 0]) if is_leg else _unit(np.cross(ours[1] - ours[0], ours[2] - ours[1]))
            guess = their_rest[:, 0] if is_leg else np.cross(their_upper, their_rest[:, 2])
            whole[:, bones] = _limb(motion, sources, ours, hinge, guess)
    whole[:, [10, 11, 22, 23]] = whole[:, [7, 8, 20, 21]]

    axis = np.abs(their_rest[:, 1]).argmax()
    up = np.eye(3)[axis] * np.sign(their_rest[axis, 1])
    if np.median(their_moving[:, :, 1] @ up) < 0.5:
        warn(f"{path}: the figure mostly lies or hangs, taking {'xyz'[axis]} as up, as its rest pose does.")
    upright = _frame(np.roll(up, -1), up).T
    local = np.concatenate([upright @ whole[:, :1], whole[:, PARENTS[1:]].mT @ whole[:, 1:]], 1)
    return Rotation.from_matrix(local.reshape(-1, 3, 3)).as_rotvec().reshape(-1, BONES, 3)
