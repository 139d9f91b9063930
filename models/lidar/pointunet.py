"""MinkUNet between PointNet layers (Qi et al., 2017), so that the points of one voxel can differ in class."""

from typing import Any

from torch import Tensor, nn

from models.lidar.layers import Logits, RowNorm, point_layer
from models.lidar.minkunet import MinkUNet
from models.lidar.packing import PackedGrid

_CHANNELS = 32


class PointUNet(nn.Module):
    """Point features (N, C), voxel `coords` (M, 4) and each point's voxel (N,) give logits (N, outputs)."""

    def __init__(self, in_channels: int, outputs: int, *trunk: Any, standardise: bool = False) -> None:
        """`trunk` is `MinkUNet`'s width, blocks and dropout."""
        super().__init__()
        self.standardise = RowNorm(in_channels, affine=False) if standardise else nn.Identity()
        self.encoder = point_layer(in_channels, _CHANNELS)
        self.unet = MinkUNet(_CHANNELS, _CHANNELS, *trunk)
        self.own = nn.Linear(_CHANNELS, _CHANNELS, bias=False)
        self.head = nn.Sequential(RowNorm(_CHANNELS), nn.ReLU(inplace=True), nn.Linear(_CHANNELS, outputs))

    def forward(self, features: Tensor, coords: Tensor, voxels: Tensor, packed: PackedGrid | None = None) -> Logits:
        points = self.encoder(self.standardise(features))
        sums = points.new_zeros(len(coords), _CHANNELS, dtype=features.dtype).index_add(
            0, voxels, points.type_as(features)
        )
        counts = sums.new_zeros(len(coords)).index_add(0, voxels, sums.new_ones(len(voxels)))
        context = self.unet(sums / counts[:, None], coords, packed).main
        return Logits(self.head(self.own(points) + context.index_select(0, voxels)))
