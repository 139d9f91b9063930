"""Cylinder3D (Zhu et al., 2021): asymmetric sparse convolutions on a (radius, azimuth, height) grid."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.lidar.layers import Logits, RowNorm, point_layer
from models.lidar.packing import PackedGrid
from models.lidar.sparse_conv import StridedConv, SubmanifoldConv, TransposedConv
from models.lidar.sparse_grid import SparseGrid, Triple

_ACROSS, _ALONG = (1, 3, 3), (3, 1, 3)
_AXES = ((3, 1, 1), (1, 3, 1), (1, 1, 3))
_STRIDES = ((2, 2, 2), (2, 2, 2), (2, 2, 1), (2, 2, 1))  # the grid is only 32 cells high


class Chain(nn.Module):
    """Submanifold convolutions, each followed by LeakyReLU and then batch norm."""

    def __init__(self, in_channels: int, channels: int, *kernels: Triple) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            SubmanifoldConv(channels if index else in_channels, channels, kernel)
            for index, kernel in enumerate(kernels)
        )
        self.norms = nn.ModuleList(RowNorm(channels) for _ in kernels)

    def forward(self, features: Tensor, grid: SparseGrid) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            features = norm(F.leaky_relu(conv(features, grid)))
        return features


class AsymmetricBlock(nn.Module):
    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.first = Chain(in_channels, channels, _ACROSS, _ALONG)
        self.second = Chain(in_channels, channels, _ALONG, _ACROSS)

    def forward(self, features: Tensor, grid: SparseGrid) -> Tensor:
        return self.first(features, grid) + self.second(features, grid)


class DownStage(nn.Module):
    def __init__(self, in_channels: int, channels: int, stride: Triple) -> None:
        super().__init__()
        self.block = AsymmetricBlock(in_channels, channels)
        self.down = StridedConv(channels, channels, 3, stride)

    def forward(self, features: Tensor, grid: SparseGrid) -> tuple[Tensor, Tensor, SparseGrid]:
        """(skip, coarse features, coarse grid)."""
        skip = self.block(features, grid)
        return skip, self.down(skip, grid), self.down.output_grid(grid)


class UpStage(nn.Module):
    def __init__(self, in_channels: int, channels: int, stride: Triple) -> None:
        super().__init__()
        self.narrow = Chain(in_channels, channels, (3, 3, 3))
        self.up = TransposedConv(channels, channels, 3, stride)
        self.refine = Chain(channels, channels, _ACROSS, _ALONG, (3, 3, 3))

    def forward(self, features: Tensor, skip: Tensor, coarse: SparseGrid, fine: SparseGrid) -> Tensor:
        return self.refine(self.up(self.narrow(features, coarse), fine) + skip, fine)


class AxisGate(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(SubmanifoldConv(channels, channels, k) for k in _AXES)
        self.norms = nn.ModuleList(RowNorm(channels) for _ in self.convs)

    def forward(self, features: Tensor, grid: SparseGrid) -> Tensor:
        gates = [norm(conv(features, grid)).sigmoid() for conv, norm in zip(self.convs, self.norms, strict=True)]
        return features * (gates[0] + gates[1] + gates[2])


def _grid(coords: Tensor, shape: Triple | None) -> SparseGrid:
    return SparseGrid(coords, shape, trimmed=shape is None)


def pack_cylinder(coords: Tensor, shape: Triple | None, device_type: str) -> PackedGrid:
    """Every map that training on these cells needs."""
    grid = finest = _grid(coords, shape)
    for kernel in _AXES:
        grid.submanifold_map(kernel)
    for stride in _STRIDES:
        for kernel in (_ACROSS, _ALONG, (3, 3, 3)):
            grid.submanifold_map(kernel)
        grid = grid.strided((3, 3, 3), stride)[0]
    grid.submanifold_map((3, 3, 3))
    return PackedGrid.of(finest.finish(device_type))


class Cylinder3D(nn.Module):
    """Point features (N, C), each point's cell (N,) and the cells' `coords` (M, 4) give logits (M, outputs).

    The auxiliary head gives (N, outputs), from a point's own features and its cell's. This is OpenPCSeg's network,
    unless it is given the grid's `shape`: its coarse grids are then bounded as dense tensors are, its point layers
    narrow with the width, and its auxiliary head concatenates.
    """

    def __init__(self, in_channels: int, outputs: int, width: float = 1.0, shape: Triple | None = None) -> None:
        super().__init__()
        self.shape = shape
        base = int(32 * width)
        wide = 256 if shape is None else 8 * base
        self.point_net = nn.Sequential(
            RowNorm(in_channels),
            *(point_layer(*pair) for pair in pairwise([in_channels, wide // 4, wide // 2, wide])),
            nn.Linear(wide, wide),
        )
        self.compress = nn.Sequential(nn.Linear(wide, 16), nn.ReLU())
        self.stem = AsymmetricBlock(16, base)
        c = [base * 2**level for level in range(5)]
        self.encoders = nn.ModuleList(DownStage(c[i], c[i + 1], _STRIDES[i]) for i in range(4))
        self.decoders = nn.ModuleList(UpStage(c[min(i + 2, 4)], c[i + 1], _STRIDES[i]) for i in range(4))
        self.gate = AxisGate(2 * base)
        self.head = SubmanifoldConv(4 * base, outputs)
        self.head_bias = nn.Parameter(torch.zeros(outputs))
        if shape is None:
            self.to_points = nn.Sequential(nn.Linear(4 * base, wide), RowNorm(wide), nn.LeakyReLU())
            self.point_head: nn.Module = nn.Linear(wide, outputs)
        else:
            self.point_head = nn.Sequential(point_layer(12 * base, 4 * base), nn.Linear(4 * base, outputs))

    def forward(
        self, features: Tensor, coords: Tensor, point_cells: Tensor, packed: PackedGrid | None = None
    ) -> Logits:
        points = self.point_net(features)
        pooled = points.new_zeros(len(coords), points.shape[1])
        pooled = pooled.scatter_reduce(0, point_cells[:, None].expand_as(points), points, "amax", include_self=False)

        grids, skips = [_grid(coords, self.shape) if packed is None else packed.unpack()], []
        cells = self.stem(self.compress(pooled), grids[0])
        for encoder in self.encoders:
            skip, cells, coarse = encoder(cells, grids[-1])
            skips.append(skip)
            grids.append(coarse)
        for level in reversed(range(4)):
            cells = self.decoders[level](cells, skips[level], grids[level + 1], grids[level])
        cells = torch.cat([self.gate(cells, grids[0]), cells], dim=1)

        logits = self.head(cells, grids[0]) + self.head_bias
        if not self.training:
            return Logits(logits)
        context = cells.index_select(0, point_cells)
        joined = points + self.to_points(context) if self.shape is None else torch.cat([points, context], dim=1)
        return Logits(logits, (self.point_head(joined),))
