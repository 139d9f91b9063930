"""nerfstudio's `transforms.json`. A frame's matrix takes its camera, which looks along -z with y up, to the world."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from data.fusion.cameras import Camera, Lens
from data.fusion.georeference import Poses, moved
from data.fusion.scene_parts import parsing
from engines.errors import InputError

_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")
_DISTORTION = ("k1", "k2", "k3", "k4", "p1", "p2")  # in the order of `distortion_params`
_FLIP = np.diag([1.0, -1.0, -1.0])


def parse_transforms(path: Path, stated: dict[str, Any]) -> Poses:
    """In the frame that the poses had before nerfstudio turned them, which is that of any cloud but the file's own."""
    with parsing(f"{path} is not as nerfstudio writes it", "Make it with ns-process-data."):
        applied = np.eye(4)
        applied[:3] = np.array(stated.get("applied_transform", applied), float)[:3] * stated.get("applied_scale", 1)
        undone = np.linalg.inv(applied).astype(float)
        cameras = [moved(_camera(path, stated | frame), undone) for frame in stated["frames"]]
        if not cameras:
            raise ValueError("it has no frames")
        own_cloud = path.parent / stated["ply_file_path"] if stated.get("ply_file_path") else None
    return Poses(cameras, own_cloud=own_cloud, to_own_cloud=applied)


def _camera(path: Path, terms: dict[str, Any]) -> Camera:
    """`terms` are a frame's, over those of the whole file."""
    model = "OPENCV_FISHEYE" if terms.get("is_fisheye") else terms.get("camera_model", "OPENCV")
    if model not in _MODELS:
        raise InputError(f"{path} has a {model} camera; the supported ones are {', '.join(_MODELS)}. Undistort first.")
    width, height = int(terms["w"]), int(terms["h"])
    has_angle = "fl_x" not in terms and "camera_angle_x" in terms
    fx = width / 2 / math.tan(terms["camera_angle_x"] / 2) if has_angle else terms["fl_x"]
    values = terms.get("distortion_params") or [terms.get(name, 0.0) for name in _DISTORTION]
    middle = terms.get("cx", width / 2), terms.get("cy", height / 2)
    lens = Lens(width, height, fx, terms.get("fl_y", fx), *middle, **dict(zip(_DISTORTION, values, strict=True)))
    pose = np.array(terms["transform_matrix"], float)
    if not (np.isfinite(pose).all() and np.linalg.det(pose[:3, :3]) > 0):
        raise ValueError(f"the matrix of {terms['file_path']} is not a pose")
    return Camera(str(terms["file_path"]), lens, _FLIP @ pose[:3, :3].T, pose[:3, 3])
