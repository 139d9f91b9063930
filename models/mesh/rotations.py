"""Conversions between rotation matrices, axis-angle vectors and six-number codes, with finite gradients."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def six_to_matrix(six: Tensor) -> Tensor:
    """Gram–Schmidt on the columns of a row-major 3×2 matrix (Zhou et al., CVPR 2019)."""
    first, second = six.unflatten(-1, (3, 2)).unbind(-1)
    first = functional.normalize(first.contiguous(), dim=-1)
    second = functional.normalize(second - (first * second).sum(-1, keepdim=True) * first, dim=-1)
    return torch.stack([first, second, torch.linalg.cross(first, second)], -1)


def matrix_to_six(matrices: Tensor) -> Tensor:
    return matrices[..., :2].flatten(-2)


def axis_angle_to_matrix(vectors: Tensor) -> Tensor:
    """Rodrigues' formula, written with sinc so that it holds at zero."""
    x, y, z = vectors.unbind(-1)
    zero = torch.zeros_like(x)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    half_turns = vectors.norm(dim=-1)[..., None, None] / math.pi
    identity = torch.eye(3, dtype=vectors.dtype, device=vectors.device)
    return identity + half_turns.sinc() * cross + (half_turns / 2).sinc() ** 2 / 2 * (cross @ cross)


def matrix_to_axis_angle(matrices: Tensor) -> Tensor:
    """The angle is at most π. Goes through a quaternion, which stays well conditioned at π, where upright roots lie."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = matrices.flatten(-2).unbind(-1)
    # Row i is the quaternion (w, x, y, z) times 4 of its i-th part; the largest diagonal entry marks the safest row.
    candidates = torch.stack(
        [
            *(1 + xx + yy + zz, zy - yz, xz - zx, yx - xy),
            *(zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx),
            *(xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy),
            *(yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz),
        ],
        -1,
    ).unflatten(-1, (4, 4))
    safest = candidates.diagonal(dim1=-2, dim2=-1).argmax(-1)
    quaternions = functional.normalize(candidates.take_along_dim(safest[..., None, None], -2)[..., 0, :], dim=-1)
    quaternions = torch.where(quaternions[..., :1] < 0, -quaternions, quaternions)
    half_angles = torch.atan2(quaternions[..., 1:].norm(dim=-1, keepdim=True), quaternions[..., :1])
    return 2 * quaternions[..., 1:] / (half_angles / math.pi).sinc()
