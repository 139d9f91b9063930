"""Carrying features between points and the cells of a grid."""

from collections.abc import Sequence

import torch
from torch import Tensor

from models.lidar.sparse_grid import SparseGrid, pack
from models.lidar.transfer_matrix import Transfer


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


def to_points(features: Tensor, grids: Sequence[SparseGrid], level: int) -> Tensor:
    """From one level of a pyramid to the sites of its finest, which stand for the points. The grid keeps the map."""
    if level and "from" not in grids[level].transfers:
        grids[level].transfers["from"] = voxels_to_points(grids[level], grids[0].coords, 2**level)
    return grids[level].transfers["from"](features) if level else features


def to_voxels(points: Tensor, grids: Sequence[SparseGrid], level: int) -> Tensor:
    """The other way."""
    if level and "to" not in grids[level].transfers:
        grids[level].transfers["to"] = points_to_voxels(grids[level], grids[0].coords, 2**level)
    return grids[level].transfers["to"](points) if level else points


def _corner_keys(points: Tensor, stride: int) -> Tensor:
    return pack(torch.cat([points[:, :1], points[:, 1:].div(stride, rounding_mode="floor")], dim=1))


def points_to_pixels(pixels: Tensor, size: tuple[int, int, int], stride: int) -> Transfer:
    """The mean of each pixel's points, for a (batch, height, width) image flattened to rows.

    `pixels` is (N, 3) integer (batch, row, column) in an image `stride` times as fine.
    """
    batch, height, width = size
    cells = (pixels[:, 0] * height + pixels[:, 1] // stride) * width + pixels[:, 2] // stride
    points = torch.arange(len(cells), device=cells.device)
    return Transfer(points, cells, torch.ones_like(points, dtype=torch.float32), len(points), batch * height * width)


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
