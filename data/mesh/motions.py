"""A folder of motion as poses of the open body: (frames, 24, 3) axis-angle, root first, with y up."""

import zipfile
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from data.file_lists import LeftOut, find_files
from data.mesh.body_files import read_anny
from data.mesh.bvh import read_bvh
from data.mesh.retargeting import retarget
from engines.errors import InputError, warn
from models.mesh.body import BONES

SUFFIXES = (".bvh", ".npz", ".npy")
MOST_ANGLE = 2 * np.pi + 0.01


class Poses:
    """A sample is (2, 24, 3): a pose, and a random other one to borrow limbs from."""

    def __init__(self, poses: np.ndarray, sources: list[Path]) -> None:
        self.poses, self.sources = poses.astype(np.float32), sources

    def __len__(self) -> int:
        return len(self.poses)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.poses[[index, np.random.randint(len(self))]]

    def files(self) -> list[Path]:
        return self.sources


def _read_pose_file(path: Path) -> np.ndarray:
    try:
        stored = np.load(path)
        poses = np.asarray(stored if isinstance(stored, np.ndarray) else stored["poses"], np.float32)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} holds no array of numbers named 'poses' ({error}). Fix or remove it.") from error
    if poses.shape[1:] not in ((3 * BONES,), (BONES, 3)):
        raise InputError(
            f"{path} has poses of shape {poses.shape}, not (frames, 72). Poses of another body, such as AMASS's, do "
            "not fit the open one: export them as BVH."
        )
    if not (np.abs(poses) <= MOST_ANGLE).all():
        raise InputError(f"{path} has angles that are not finite or pass 2π. Save axis-angle vectors in radians.")
    poses = poses.reshape(-1, BONES, 3)
    if not isinstance(stored, np.ndarray) and "intrinsics" in stored:  # our own `people` file, in camera space
        poses[:, 0] = (Rotation.from_rotvec([np.pi, 0, 0]) * Rotation.from_rotvec(poses[:, 0])).as_rotvec()
    angles = np.linalg.norm(poses[:, 0], axis=-1)
    uprightness = np.cos(angles) + (1 - np.cos(angles)) * (poses[:, 0, 1] / angles.clip(1e-6)) ** 2
    if len(poses) and np.median(uprightness) < 0.5:
        warn(f"{path}: its bodies mostly lie or hang. Root rotations are read with y up; turn them if z is up.")
    return poses


def read_motions(root: Path, frames_per_second: float, validation_share: float) -> tuple[Poses, Poses]:
    """Training and validation poses. The latter are the end of each file, as neighbouring frames are near copies."""
    left_out, rest_joints = LeftOut(root), read_anny().rest_joints.double().numpy()
    paths = find_files(root, SUFFIXES, left_out)
    clips = [
        retarget(read_bvh(path, frames_per_second), rest_joints, path)
        if path.suffix.lower() == ".bvh"
        else _read_pose_file(path)
        for path in paths
    ]
    left_out.warn()
    if not sum(map(len, clips)):
        raise InputError(f"task.root: {root} holds no motion. Put {', '.join(SUFFIXES)} files there.")
    cuts = [len(clip) - int(validation_share * len(clip)) for clip in clips]
    training, validation = zip(*(np.split(clip, [cut]) for clip, cut in zip(clips, cuts, strict=True)), strict=True)
    return Poses(np.concatenate(training), paths), Poses(np.concatenate(validation), paths)
