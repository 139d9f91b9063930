"""The pinhole camera: metres with x right, y down, z forward; pixels with the first pixel's centre at (0.5, 0.5)."""

import math

import torch
from torch import Tensor

from models.devices import sent

ASSUMED_FOV = 60.0  # degrees across the long side
NEAREST_DEPTH = 0.01


def focal_length(long_side: float, fov: float = ASSUMED_FOV) -> float:
    return long_side / (2 * math.tan(math.radians(fov) / 2))


def centred_intrinsics(image_sizes: Tensor, focal: float) -> Tensor:
    """(..., 2) heights and widths -> (..., 3, 3)."""
    intrinsics = torch.diag(sent([focal, focal, 1], image_sizes.device))
    intrinsics = intrinsics.repeat(*image_sizes.shape[:-1], 1, 1)
    intrinsics[..., :2, 2] = image_sizes.flip(-1) / 2
    return intrinsics


def project(points: Tensor, intrinsics: Tensor) -> Tensor:
    """(..., N, 3) points and (..., 3, 3) intrinsics -> (..., N, 2) pixels. Points behind the camera land far away."""
    rays = points[..., :2] / points[..., 2:].clamp(min=NEAREST_DEPTH)
    by_x, by_y, centre = intrinsics[..., None, :2, :].unbind(-1)
    return rays[..., :1] * by_x + rays[..., 1:] * by_y + centre  # a matrix product would run in bf16 under autocast
