"""Algebra of displacement fields: (B,D,*S) float32, channel i along array axis i, pulling values back.

`pull` and `compose` take fractions of each axis's length, the network's unit. Gradients take any unit.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from models.devices import constant
from models.warping import warp

LEAST_DETERMINANT = 0.05
MAX_UNFOLDINGS = 200


def axis_lengths(field: Tensor) -> Tensor:
    """The factor that turns a field's fractions into voxels."""
    shape = field.shape[2:]
    return constant(tuple(shape), field.device, torch.float32).view(1, -1, *[1] * len(shape))


def pull(values: Tensor, field: Tensor, padding: Literal["zeros", "border"] = "zeros") -> Tensor:
    """result(p) = values(p + side * field(p)), interpolated linearly."""
    return warp(values, field * axis_lengths(field), padding=padding)


def compose(first: Tensor, second: Tensor) -> Tensor:
    """The one field that warps as `first` and then `second` do."""
    return second + pull(first, second, padding="border")


def resize(values: Tensor, shape: Sequence[int], align_corners: bool = True) -> Tensor:
    mode = "bilinear" if len(shape) == 2 else "trilinear"
    return F.interpolate(values, tuple(shape), mode=mode, align_corners=align_corners)


def region(values: Tensor, spans: Iterable[slice | int]) -> Tensor:
    """A view of (B,C,*S) values, with one slice or index per spatial axis."""
    index: tuple[slice | int, ...] = (slice(None), slice(None), *spans)
    return values[index]


def forward_gradient(values: Tensor) -> Tensor:
    """(B,C,*S) -> (B,C,D,*(S-1))."""
    dims = values.ndim - 2
    corner = region(values, [slice(-1)] * dims)
    ahead = [region(values, (slice(1, None) if i == axis else slice(-1) for i in range(dims))) for axis in range(dims)]
    return torch.stack(ahead, dim=2) - corner[:, :, None]


def central_gradient(values: Tensor) -> Tensor:
    """(B,C,*S) -> (B,C,D,*S), one-sided at the faces."""
    return torch.stack(torch.gradient(values, dim=list(range(2, values.ndim))), dim=2)


def determinant(gradient: Tensor) -> Tensor:
    """det(I + gradient) of a (B,D,D,*S) gradient in voxels: (B,*S). At or below zero the field folds."""
    if gradient.shape[1] == 2:
        a, b, c, d = gradient.flatten(1, 2).unbind(1)
        return (a + 1) * (d + 1) - b * c
    a, b, c, d, e, f, g, h, i = gradient.flatten(1, 2).unbind(1)
    a, e, i = a + 1, e + 1, i + 1
    return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)


def unfolded(field: Tensor) -> Tensor:
    """A (D,*S) field in voxels, smoothed around its folds until it has none, and as it was elsewhere."""
    for attempt in range(MAX_UNFOLDINGS):
        folds = (determinant(central_gradient(field[None])) < LEAST_DETERMINANT)[None]
        if not folds.any():
            break
        window = 3 + attempt // 4 * 2  # a large fold only moves under a small window
        around = window_mean((window_mean(folds.float(), window) > 0).float(), window)
        field = torch.lerp(field, window_mean(field[None], window)[0], around[0])
    return field


def filter_axes(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Apply one (old length, new length) matrix along each spatial axis, in float32.

    On a CPU this is several times faster than pooling or interpolation, above all in the backward pass.
    """
    with torch.autocast(values.device.type, enabled=False):
        for matrix in matrices:  # each product moves its axis to the end, which restores the order after the last
            values = (values.flatten(3).transpose(2, 3) @ matrix).view(*values.shape[:2], *values.shape[3:], -1)
    return values


@lru_cache(maxsize=64)
def _window_matrix(length: int, window: int, device: torch.device) -> Tensor:
    index = torch.arange(length, device=device)
    inside = ((index[:, None] - index).abs() <= window // 2).float()
    return inside / inside.sum(0)


@lru_cache(maxsize=1024)
def _area_matrix(old: int, new: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        index, cell = torch.arange(old, device=device)[:, None], torch.arange(new, device=device)
        inside = (((index + 1) * new > cell * old) & (index * new < (cell + 1) * old)).float()
        return inside / inside.sum(0)


def area_mean(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Adaptive average pooling, in float32. PyTorch's has no deterministic backward on CUDA, and none in 3D on MPS."""
    matrices = [_area_matrix(old, new, values.device) for old, new in zip(values.shape[2:], shape, strict=True)]
    return filter_axes(values.float(), matrices)


def pooled(values: Tensor, factor: int) -> Tensor:
    """Average pooling, which leaves out the voxels past the last whole cell."""
    shape = [side // factor for side in values.shape[2:]]
    return area_mean(region(values, (slice(side * factor) for side in shape)), shape)


def window_mean(values: Tensor, window: int) -> Tensor:
    """The mean over the part of an odd, centred window that lies inside the image."""
    return filter_axes(values, [_window_matrix(length, window, values.device) for length in values.shape[2:]])
