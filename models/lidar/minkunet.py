"""MinkUNet (Choy, Gwak and Savarese, 2019) with OpenPCSeg's three-level head."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from models.lidar.layers import Logits, RowNorm
from models.lidar.packing import PackedGrid
from models.lidar.sparse_conv import StridedConv, SubmanifoldConv, TransposedConv
from models.lidar.sparse_grid import SparseGrid
from models.lidar.transfer import points_to_voxels, to_points, voxels_to_points

BASE_WIDTHS = (32, 32, 64, 128, 256, 256, 128, 96, 96)  # the stem, four encoders, four decoders
BLOCKS = {10: (1,) * 8, 18: (2,) * 8, 34: (2, 3, 4, 6, 2, 2, 2, 2)}  # by depth
TAP_LEVELS = (4, 2, 0)  # where the head reads: after encoder 4, decoder 2 and decoder 4


class ConvNorm(nn.Module):
    def __init__(self, conv: SubmanifoldConv | StridedConv | TransposedConv, relu: bool = True) -> None:
        super().__init__()
        self.conv = conv
        self.norm = RowNorm(conv.weight.shape[2])
        self.relu = relu

    def forward(self, features: Tensor, grid: SparseGrid) -> Tensor:
        features = self.norm(self.conv(features, grid))
        return features.relu_() if self.relu else features


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = ConvNorm(SubmanifoldConv(in_channels, out_channels))
        self.second = ConvNorm(SubmanifoldConv(out_channels, out_channels), relu=False)
        self.shortcut = None
        if in_channels != out_channels:
            self.shortcut = ConvNorm(SubmanifoldConv(in_channels, out_channels, 1), relu=False)

    def forward(self, features: Tensor, grid: SparseGrid) -> Tensor:
        shortcut = features if self.shortcut is None else self.shortcut(features, grid)
        return self.second(self.first(features, grid), grid).add_(shortcut).relu_()


class Stage(nn.Module):
    """A change of level, then residual blocks. A decoder stage is given the encoder's features to concatenate."""

    def __init__(self, resample: StridedConv | TransposedConv, skip_channels: int, channels: int, blocks: int) -> None:
        super().__init__()
        self.resample = ConvNorm(resample)
        widths = [resample.weight.shape[2] + skip_channels] + [channels] * (blocks - 1)
        self.blocks = nn.ModuleList(ResidualBlock(width, channels) for width in widths)

    def forward(self, features: Tensor, fine: SparseGrid, output: SparseGrid, skip: Tensor | None = None) -> Tensor:
        features = self.resample(features, fine)
        if skip is not None:
            features = torch.cat([features, skip], dim=1)
        for block in self.blocks:
            features = block(features, output)
        return features


def pyramid(coords: Tensor, packed: PackedGrid | None = None) -> list[SparseGrid]:
    """The five levels' grids. With `packed`, which `pack_pyramid` made of these sites, nothing is left to build."""
    grids = [SparseGrid(coords) if packed is None else packed.unpack()]
    for _ in range(4):
        grids.append(grids[-1].strided((2, 2, 2), (2, 2, 2))[0])
    return grids


def pack_pyramid(coords: Tensor, device_type: str, point_branch: bool) -> PackedGrid:
    """Every map that training on these sites needs. A `point_branch` also carries features back to the voxels."""
    grids = pyramid(coords)
    for grid in grids:
        grid.submanifold_map((3, 3, 3))
    for level in TAP_LEVELS[:-1]:
        grids[level].transfers["from"] = voxels_to_points(grids[level], grids[0].coords, 2**level)
        if point_branch:
            grids[level].transfers["to"] = points_to_voxels(grids[level], grids[0].coords, 2**level)
    return PackedGrid.of(grids[0].finish(device_type))


def walk_to_tap(
    tap: int,
    features: Tensor,
    skips: list[Tensor],
    down: Callable[[int, Tensor], Tensor],
    up: Callable[[int, Tensor], Tensor],
) -> Tensor:
    """Through a U-Net from the previous tap (or the stem) to this one. Tap 0 fills `skips`, by level.

    `down(level, features)` leaves a level, and `up(level, features)` arrives at one.
    """
    if tap == 0:
        for level in range(4):
            skips.append(features)
            features = down(level, features)
        return features
    for level in (TAP_LEVELS[tap] + 1, TAP_LEVELS[tap]):
        features = up(level, features)
    return features


class Trunk(nn.Module):
    """The U-Net, in parts that end at the head's taps, so that point and range branches can join in between."""

    def __init__(self, in_channels: int, width: float, blocks: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.widths = c = [int(width * base) for base in BASE_WIDTHS]
        self.tap_widths = [c[4], c[6], c[8]]
        self.stem = nn.ModuleList(ConvNorm(SubmanifoldConv(channels, c[0])) for channels in (in_channels, c[0]))
        self.encoders = nn.ModuleList(Stage(StridedConv(c[i], c[i]), 0, c[i + 1], blocks[i]) for i in range(4))
        self.decoders = nn.ModuleList(
            Stage(TransposedConv(c[i], c[i + 1]), c[7 - i], c[i + 1], blocks[i]) for i in range(4, 8)
        )
        self.dropout = nn.Dropout(dropout)

    def run_stem(self, features: Tensor, grids: Sequence[SparseGrid]) -> Tensor:
        for layer in self.stem:
            features = layer(features, grids[0])
        return features

    def run_to_tap(self, tap: int, features: Tensor, grids: Sequence[SparseGrid], skips: list[Tensor]) -> Tensor:
        return walk_to_tap(
            tap,
            self.dropout(features) if tap else features,
            skips,
            lambda level, x: self.encoders[level](x, grids[level], grids[level + 1]),
            lambda level, x: self.decoders[3 - level](x, grids[level], grids[level], skips[level]),
        )


class MinkUNet(nn.Module):
    """Voxel features (M, C) at sorted, distinct `coords` (M, 4) give logits (M, outputs)."""

    def __init__(
        self,
        in_channels: int,
        outputs: int,
        width: float = 1.0,
        blocks: Sequence[int] = BLOCKS[18],
        dropout: float = 0.0,
        standardise: bool = False,
    ) -> None:
        super().__init__()
        self.standardise = RowNorm(in_channels, affine=False) if standardise else nn.Identity()
        self.trunk = Trunk(in_channels, width, blocks, dropout)
        self._add_branches(in_channels)
        self.head = nn.Linear(sum(self.trunk.tap_widths), outputs)

    def _add_branches(self, in_channels: int) -> None:
        """For layers that come before the head. The order decides the initial weights and the optimizer's state."""

    def forward(self, features: Tensor, coords: Tensor, packed: PackedGrid | None = None) -> Logits:
        grids = pyramid(coords, packed)
        skips: list[Tensor] = []
        features = self.trunk.run_stem(self.standardise(features), grids)
        logits: Tensor = self.head.bias
        # Interpolation is linear, so each tap's slice of the head goes first and only class scores travel.
        for tap, weight in enumerate(self.head.weight.split(self.trunk.tap_widths, dim=1)):
            features = self.trunk.run_to_tap(tap, features, grids, skips)
            logits = logits + to_points(features @ weight.T, grids, TAP_LEVELS[tap])
        return Logits(logits)
