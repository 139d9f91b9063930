"""Biovision hierarchy (BVH) files: a skeleton, then one row of angles per frame."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from data.formats.text import read_text
from engines.errors import InputError
from models.mesh.body import BONE_NAMES, BONES, PARENTS

CENTIMETRES = 100
MAX_BYTES, MAX_JOINTS = 100_000_000, 500  # 15 minutes at 120 frames a second; a rig with face and fingers
_CHANNELS = [axis + kind for kind in ("position", "rotation") for axis in "xyz"]


@dataclass
class Motion:
    """J joints, parents first, over T frames, in the file's own units and axes."""

    names: list[str]
    parents: list[int]
    rest: np.ndarray  # (J, 3): positions when every angle is 0
    turns: np.ndarray  # (T, J, 3, 3): whole rotations
    positions: np.ndarray  # (T, J, 3)


@dataclass
class _Joint:
    name: str
    parent: int
    offset: np.ndarray
    channels: list[str]


def _hierarchy(text: str) -> list[_Joint]:
    joints: list[_Joint] = []
    stack, name, words = [-1], "", iter(text.replace("{", " { ").replace("}", " } ").split())
    for word in words:
        keyword = word.upper()
        if keyword in ("ROOT", "JOINT", "END"):
            name = " ".join(iter(words.__next__, "{"))
            joints.append(_Joint("" if keyword == "END" else name, stack[-1], np.zeros(3), []))
            stack.append(len(joints) - 1)
            if len(joints) > MAX_JOINTS:
                raise ValueError(f"it goes on past the limit of {MAX_JOINTS} joints")
        elif keyword == "OFFSET":
            joints[stack[-1]].offset = np.array([float(next(words)) for _ in range(3)])
        elif keyword == "CHANNELS":
            joints[stack[-1]].channels = [next(words).lower() for _ in range(int(next(words)))]
            if unknown := set(joints[stack[-1]].channels) - set(_CHANNELS):
                raise ValueError(f"{name} has the unknown channel {min(unknown)}")
        elif keyword == "}":
            stack.pop()
    if not joints or stack != [-1]:
        raise ValueError("its hierarchy is missing or its braces do not close")
    return joints


def _rows(text: str, width: int) -> tuple[np.ndarray, float]:
    _, count, rest = text.split(":", 2)  # "Frames: N", "Frame Time: seconds", then the numbers
    frames, numbers = int(count.split()[0]), np.array(rest.split(), float)
    if len(numbers) != 1 + frames * width or not frames:
        raise ValueError(f"it states {frames} frames of {width} numbers, but holds {len(numbers) - 1} numbers")
    if not np.isfinite(numbers).all() or numbers[0] <= 0:
        raise ValueError("its numbers are not all finite, or its frame time is not positive")
    return numbers[1:].reshape(frames, width), numbers[0]


def read_bvh(path: Path, frames_per_second: float | None = None) -> Motion:
    """Every frame, or every n-th so that about `frames_per_second` remain."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{path} has {size / 1e6:,.0f} MB; the limit is {MAX_BYTES / 1e6:.0f} MB. Split it.")
    hierarchy, found, motion = read_text(path).rpartition("MOTION")
    try:
        if not found:
            raise ValueError("it has no MOTION section")
        joints = _hierarchy(hierarchy)
        rows, frame_time = _rows(motion, sum(len(joint.channels) for joint in joints))
    except (ValueError, IndexError, StopIteration) as error:
        raise InputError(f"{path} is not a whole BVH file: {error}. Export it again, or remove it.") from error
    rows = rows[:: max(1, round(1 / (frame_time * frames_per_second))) if frames_per_second else 1]

    # One spare entry at the end stands for the world, which is the root's parent, -1.
    turns = np.tile(np.eye(3), (len(rows), len(joints) + 1, 1, 1))
    positions, rest, columns = np.zeros(turns.shape[:3]), np.zeros((len(joints) + 1, 3)), iter(rows.T)
    for index, joint in enumerate(joints):
        turn, offsets = turns[:, joint.parent], np.tile(joint.offset, (len(rows), 1))
        for channel, values in zip(joint.channels, columns, strict=False):
            if channel.endswith("rotation"):
                turn = turn @ Rotation.from_euler(channel[0], values[:, None], degrees=True).as_matrix()
            else:
                offsets[:, "xyz".index(channel[0])] = values
        turns[:, index], rest[index] = turn, rest[joint.parent] + joint.offset
        positions[:, index] = positions[:, joint.parent] + np.einsum("tij,tj->ti", turns[:, joint.parent], offsets)
    names, parents = [joint.name for joint in joints], [joint.parent for joint in joints]
    return Motion(names, parents, rest[:-1], turns[:, :-1], positions[:, :-1])


def _describe(bone: int, offsets: np.ndarray, order: list[int]) -> Iterator[str]:
    """The lines of `bone` and all below it. `order` collects the bones as they are written."""
    order.append(bone)
    place = "OFFSET {:.4f} {:.4f} {:.4f}".format
    moves = "6 Xposition Yposition Zposition" if bone == 0 else "3"
    inside = [place(*offsets[bone]), f"CHANNELS {moves} Zrotation Xrotation Yrotation"]
    for child in (children := [child for child in range(BONES) if PARENTS[child] == bone]):
        inside += _describe(child, offsets, order)
    if not children:
        inside += ["End Site", "{", "\t" + place(*offsets[bone] / 2), "}"]
    yield from (f"{'JOINT' if bone else 'ROOT'} {BONE_NAMES[bone]}", "{", *("\t" + line for line in inside), "}")


def write_bvh(path: Path, rest_joints: np.ndarray, rotations: np.ndarray, roots: np.ndarray, frame_time: float) -> None:
    """Rest joints (24, 3), rotations (T, 24, 3, 3) and root positions (T, 3), in metres; the file is in centimetres."""
    order: list[int] = []
    lines = list(_describe(0, CENTIMETRES * (rest_joints - rest_joints[[0, *PARENTS[1:]]]), order))
    angles = Rotation.from_matrix(rotations[:, order].reshape(-1, 3, 3)).as_euler("ZXY", degrees=True)
    angles = np.unwrap(angles.reshape(len(roots), -1), period=360, axis=0)  # or editors spin between frames
    header = "\n".join(["HIERARCHY", *lines, "MOTION", f"Frames: {len(roots)}", f"Frame Time: {frame_time:.8f}"])
    np.savetxt(path, np.hstack([CENTIMETRES * roots, angles]), "%.4f", header=header, comments="")
