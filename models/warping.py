"""Resampling images and label maps, in 2D or 3D.

Coordinates and displacements are (B, D, *shape), in voxels; channel i runs along array axis i, and voxel centres lie
on the integers. Every warp pulls back: coordinates say where in the source each output voxel is read. Results are
float32 under autocast too, because half precision cannot address a voxel.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from models.devices import sent

Padding = Literal["zeros", "border"]

_SLAB_VOXELS = 2**21  # resampled at a time, which bounds the memory of coordinates and votes


def voxel_coordinates(shape: Sequence[int], device: torch.device | None = None) -> Tensor:
    """(D, *shape): each voxel's own index."""
    axes = [torch.arange(side, dtype=torch.float32, device=device) for side in shape]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))


def transform_coordinates(matrix: Any, coordinates: Tensor) -> Tensor:
    """Apply a (D+1, D+1) affine matrix, array or tensor, to (D, ...) coordinates."""
    matrix = sent(matrix, coordinates.device, torch.float32)
    with torch.autocast(coordinates.device.type, enabled=False):
        return torch.addmm(matrix[:-1, -1:], matrix[:-1, :-1], coordinates.flatten(1)).view(coordinates.shape)


def sample(images: Tensor, coordinates: Tensor, padding: Padding = "zeros") -> Tensor:
    """Linear interpolation of (B, C, *S) at (B, D, *T), giving (B, C, *T). Differentiable in both."""
    if images.is_mps or (images.is_cuda and torch.are_deterministic_algorithms_enabled()):
        return _PortableSample.apply(images.float(), coordinates.float(), padding)
    return _grid_sample(images, coordinates, padding)


def _grid_sample(images: Tensor, coordinates: Tensor, padding: Padding) -> Tensor:
    # align_corners=False gives the same result as True here, and stays defined for a side of one voxel.
    axes = zip(coordinates.float().unbind(1), images.shape[2:], strict=True)
    grid = torch.stack([position * (2 / side) + (1 / side - 1) for position, side in axes][::-1], dim=-1)
    if padding == "border" and torch.is_grad_enabled():
        grid = grid.nan_to_num(0.0)  # on a NaN, PyTorch's 2D CPU kernel writes out of bounds in backward
    with torch.autocast(images.device.type, enabled=False):
        return functional.grid_sample(images.float(), grid, "bilinear", padding, align_corners=False)


class _PortableSample(torch.autograd.Function):
    """`grid_sample` without its backward kernel, which is not deterministic on CUDA and is missing on MPS."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, coordinates: Tensor, padding: Padding) -> Tensor:
        ctx.save_for_backward(images, coordinates)
        ctx.padding = padding
        return _grid_sample(images, _kept_inside(coordinates, images) if padding == "border" else coordinates, "zeros")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[:2]
        images, coordinates = (
            x.detach().requires_grad_(need) for x, need in zip(ctx.saved_tensors, needs, strict=True)
        )
        # A corner at a time, so that only one corner's indices and weights are ever in memory.
        for corner in itertools.product((0, 1), repeat=coordinates.shape[1]):
            with torch.enable_grad():
                points = _kept_inside(coordinates, images) if ctx.padding == "border" else coordinates
                _corner_share(images, points, corner).backward(gradient.flatten(2))
        return images.grad, coordinates.grad, None


def _kept_inside(coordinates: Tensor, images: Tensor) -> Tensor:
    """As in `grid_sample`, a point exactly on a face has no gradient across it."""
    axes = zip(coordinates.unbind(1), images.shape[2:], strict=True)
    return torch.stack([x.where((x > 0) & (x < side - 1), x.detach().clamp(0, side - 1)) for x, side in axes], dim=1)


def _corner_share(images: Tensor, coordinates: Tensor, corner: Sequence[int]) -> Tensor:
    """(B, C, N): what one of each point's 2^D neighbours adds to its linear interpolation."""
    positions = coordinates.flatten(2).unbind(1)
    index, weight = torch.zeros_like(positions[0], dtype=torch.long), torch.ones_like(positions[0])
    for position, offset, side in zip(positions, corner, images.shape[2:], strict=True):
        low = position.detach().floor()
        voxel = low.long() + offset
        weight = weight * (position - low if offset else low + 1 - position) * ((voxel >= 0) & (voxel < side))
        index = index * side + voxel.clamp(0, side - 1)
    return images.flatten(2).gather(2, index[:, None].expand(-1, images.shape[1], -1)) * weight[:, None]


def sample_nearest(labels: Tensor, coordinates: Tensor) -> Tensor:
    """The nearest of (B, *S) integer labels at (B, D, *T), giving (B, *T); 0 outside."""
    index = torch.zeros_like(coordinates[:, 0], dtype=torch.long)
    inside = torch.ones_like(index, dtype=torch.bool)
    for position, side in zip((coordinates + 0.5).floor().long().unbind(1), labels.shape[1:], strict=True):
        inside &= (position >= 0) & (position < side)
        index = index * side + position.clamp(0, side - 1)
    return labels.flatten(1).gather(1, index.flatten(1)).view_as(index) * inside


def sample_by_vote(labels: Tensor, coordinates: Tensor) -> Tensor:
    """Like `sample_nearest`, but the label with the greatest summed linear weight among the 2^D neighbours wins.

    This is the argmax of interpolated one-hot maps, at a cost that does not grow with the number of classes.
    """
    return torch.stack([_vote(one, points) for one, points in zip(labels, coordinates, strict=True)])


def warp(images: Tensor, displacement: Tensor, padding: Padding = "zeros") -> Tensor:
    """images(p + displacement(p))."""
    return sample(images, voxel_coordinates(displacement.shape[2:], displacement.device) + displacement, padding)


def resample(image: Tensor, matrix: Any, shape: Sequence[int], padding: Padding = "zeros") -> Tensor:
    """One (C, *S) image on a grid of `shape`; the affine `matrix` takes that grid's indices to the image's."""
    slabs = [sample(image[None], points, padding)[0] for points in _slab_coordinates(matrix, shape, image.device)]
    return torch.cat(slabs, dim=1)


def resample_labels(labels: Tensor, matrix: Any, shape: Sequence[int]) -> Tensor:
    """`resample` for one (*S) label map, by vote."""
    return torch.cat([_vote(labels, points[0]) for points in _slab_coordinates(matrix, shape, labels.device)])


def _slab_coordinates(matrix: Any, shape: Sequence[int], device: torch.device) -> Iterator[Tensor]:
    thickness = max(1, _SLAB_VOXELS // math.prod(shape[1:]))
    for start in range(0, shape[0], thickness):
        indices = voxel_coordinates((min(thickness, shape[0] - start), *shape[1:]), device)
        indices[0] += start
        yield transform_coordinates(matrix, indices)[None]


def _vote(labels: Tensor, coordinates: Tensor) -> Tensor:
    ndim = labels.ndim
    padded = functional.pad(labels, (1, 2) * ndim).contiguous()  # background wherever a neighbour can fall outside
    points = torch.stack([(axis + 1).clamp_(0, side + 1) for axis, side in zip(coordinates, labels.shape, strict=True)])
    points = points.flatten(1)
    cells = points.int()
    strides = padded.stride()
    first = sum((cells[axis] * strides[axis] for axis in range(ndim - 1)), start=cells[-1])
    offsets = [sum(corner) for corner in itertools.product(*((0, stride) for stride in strides))]
    neighbours = torch.stack([padded.flatten()[offset:].index_select(0, first) for offset in offsets])

    # Most voxels lie inside one label, and of the rest most give a label an outright majority: few need a full count.
    winners = neighbours.amin(0)
    contested = (winners != neighbours.amax(0)).nonzero()[:, 0]
    candidates = neighbours.gather(1, contested.expand(len(neighbours), -1))
    weights = points.new_ones(1, len(contested))
    for fraction in points.gather(1, contested.expand(ndim, -1)).frac_():
        weights = (weights[:, None] * torch.stack([1 - fraction, fraction])).flatten(0, 1)

    def votes_for(label: Tensor) -> Tensor:
        return (candidates == label).float().mul_(weights).sum(0)

    low, high = candidates.amin(0), candidates.amax(0)
    low_votes, high_votes = votes_for(low), votes_for(high)
    winners.scatter_(0, contested, torch.where(high_votes > low_votes, high, low))
    undecided = (torch.maximum(low_votes, high_votes) < 0.5).nonzero()[:, 0]
    candidates, weights = candidates[:, undecided], weights[:, undecided]
    votes = torch.stack([votes_for(candidate) for candidate in candidates], dim=1)
    winners[contested[undecided]] = candidates.gather(0, votes.argmax(1)[None])[0]
    return winners.view(coordinates.shape[1:])
