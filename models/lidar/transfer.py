"""Carrying features between points and the cells of a grid."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.lidar.sorting import stable_order
from models.lidar.sparse_grid import SparseGrid, pack


class _CompressedRows(NamedTuple):
    columns: Tensor
    starts: Tensor
    weights: Tensor

    def times(self, features: Tensor) -> Tensor:
        weights = self.weights.to(features.dtype)
        return F.embedding_bag(self.columns, features.contiguous(), self.starts, mode="sum", per_sample_weights=weights)


def _compress(rows: Tensor, columns: Tensor, weights: Tensor, num_rows: int) -> _CompressedRows:
    order = stable_order(rows.int())
    rows, columns, weights = (values.index_select(0, order) for values in (rows, columns, weights))
    starts = torch.searchsorted(rows, torch.arange(num_rows, device=rows.device), out_int32=True)
    return _CompressedRows(columns.int(), starts, weights)


class Transfer:
    """A fixed weighted mean: `transfer(features)[t]` averages the rows `sources[i]` for which `targets[i] == t`.

    A target with no source gets zeros.
    """

    def __init__(self, sources: Tensor, targets: Tensor, weights: Tensor, num_sources: int, num_targets: int) -> None:
        self._sources, self._targets, self._num_sources = sources, targets, num_sources
        self._weights = weights / weights.new_zeros(num_targets).index_add_(0, targets, weights)[targets]
        self.matrix = _compress(targets, sources, self._weights, num_targets)

    @cached_property
    def transpose(self) -> _CompressedRows:
        return _compress(self._sources, self._targets, self._weights, self._num_sources)

    def finish(self) -> None:
        """Lay out the backward pass now, and drop what it is made from."""
        self.__dict__ = {"matrix": self.matrix, "transpose": self.transpose}

    def __call__(self, features: Tensor) -> Tensor:
        return _Transfer.apply(features, self)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, transfer: Transfer) -> Tensor:
        context.transfer = transfer
        return transfer.matrix.times(features)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.transfer.transpose.times(gradient), None


def points_to_cells(point_cells: Tensor, num_cells: int) -> Transfer:
    """The mean of each cell's points."""
    points = torch.arange(len(point_cells), device=point_cells.device)
    return Transfer(points, point_cells, torch.ones_like(points, dtype=torch.float32), len(points), num_cells)


def points_to_voxels(grid: SparseGrid, points: Tensor, stride: int = 1) -> Transfer:
    """The mean of each voxel's points. `points` is (N, 4) (batch, x, y, z), in units of 1/`stride` voxel."""
    voxels, inside = next(grid.window_pairs(_corner_keys(points, stride), (1, 1, 1)))
    return Transfer(inside, voxels, torch.ones_like(inside, dtype=torch.float32), len(points), len(grid))


def voxels_to_points(grid: SparseGrid, points: Tensor, stride: int = 1) -> Transfer:
    """Trilinear interpolation over the occupied corners. Voxel v lies at v * `stride` in the units of `points`."""
    fraction = (points[:, 1:] % stride / stride).float().T
    x, y, z = (torch.stack([1 - along, along]) for along in fraction)
    corner_weights = (x[:, None, None] * y[None, :, None] * z[None, None, :]).flatten(0, 2)  # (8, N)
    corners = list(grid.window_pairs(_corner_keys(points, stride), (2, 2, 2)))
    voxels, rows = (torch.cat(side) for side in zip(*corners, strict=True))
    weights = torch.cat([weight[hits] for weight, (_, hits) in zip(corner_weights, corners, strict=True)])
    used = (weights > 0).nonzero().squeeze(1)
    return Transfer(voxels[used], rows[used], weights[used], len(grid), len(points))


def from_level(grids: Sequence[SparseGrid], level: int) -> Transfer:
    """From one level of a pyramid to the sites of its finest. The grid keeps it."""
    if "from" not in grids[level].transfers:
        grids[level].transfers["from"] = voxels_to_points(grids[level], grids[0].coords, 2**level)
    return grids[level].transfers["from"]


def to_level(grids: Sequence[SparseGrid], level: int) -> Transfer:
    """The other way."""
    if "to" not in grids[level].transfers:
        grids[level].transfers["to"] = points_to_voxels(grids[level], grids[0].coords, 2**level)
    return grids[level].transfers["to"]


def _corner_keys(points: Tensor, stride: int) -> Tensor:
    return pack(torch.cat([points[:, :1], points[:, 1:].div(stride, rounding_mode="floor")], dim=1))


def points_to_pixels(pixels: Tensor, size: tuple[int, int, int], stride: int) -> Transfer:
    """The mean of each pixel's points, for a (batch, height, width) image flattened to rows.

    `pixels` is (N, 3) integer (batch, row, column) in an image `stride` times as fine.
    """
    batch, height, width = size
    cells = (pixels[:, 0] * height + pixels[:, 1] // stride) * width + pixels[:, 2] // stride
    return points_to_cells(cells, batch * height * width)


def pixels_to_points(pixels: Tensor, size: tuple[int, int, int], stride: int) -> Transfer:
    """Bilinear samples of the same image. Columns wrap around, as azimuth does."""
    batch, height, width = size
    position = (pixels[:, 1:] + 0.5) / stride - 0.5
    steps = torch.cartesian_prod(*[torch.arange(2, device=pixels.device)] * 2)
    corners = position.floor().long()[:, None] + steps  # (N, 4, 2)
    weights = (1 - (corners - position[:, None]).abs()).prod(dim=2)
    cells = (pixels[:, :1] * height + corners[..., 0].clamp(0, height - 1)) * width + corners[..., 1] % width
    points = torch.arange(4 * len(pixels), device=pixels.device) // 4
    return Transfer(cells.flatten(), points, weights.flatten(), batch * height * width, len(pixels))
