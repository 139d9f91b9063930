"""After RPVNet (Xu et al., 2021): range, point and voxel branches summed, with no gate.

The range branch is our own layout of SalsaNext's blocks (Cortinhal, Tzelepis and Aksoy, 2020), not OpenPCSeg's.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.lidar.layers import Logits, image_layer, point_layer
from models.lidar.minkunet import TAP_LEVELS, MinkUNet, pyramid, walk_to_tap
from models.lidar.packing import PackedGrid
from models.lidar.transfer import pixels_to_points, points_to_pixels, to_points, to_voxels


class ContextBlock(nn.Module):
    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.shortcut = image_layer(in_channels, channels, 1)
        self.body = nn.Sequential(image_layer(channels, channels), image_layer(channels, channels, dilation=2))

    def forward(self, image: Tensor) -> Tensor:
        image = self.shortcut(image)
        return image + self.body(image)


class DilatedBlock(nn.Module):
    """Three convolutions of growing reach, whose outputs are merged and added to a shortcut."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.shortcut = image_layer(in_channels, channels, 1)
        self.near = image_layer(in_channels, channels)
        self.middle = image_layer(channels, channels, dilation=2)
        self.far = image_layer(channels, channels, 2, dilation=2)
        self.merge = image_layer(3 * channels, channels, 1)

    def forward(self, image: Tensor) -> Tensor:
        near = self.near(image)
        middle = self.middle(near)
        return self.shortcut(image) + self.merge(torch.cat([near, middle, self.far(middle)], dim=1))


class UpBlock(nn.Module):
    def __init__(self, in_channels: int, skip_channels: int, channels: int) -> None:
        super().__init__()
        # The 1×1 convolution makes any width divisible by the shuffle's 4.
        self.up = nn.Sequential(nn.Conv2d(in_channels, 4 * (in_channels // 4), 1), nn.PixelShuffle(2))
        self.block = DilatedBlock(in_channels // 4 + skip_channels, channels)

    def forward(self, image: Tensor, skip: Tensor) -> Tensor:
        return self.block(torch.cat([self.up(image), skip], dim=1))


class RangeUNet(nn.Module):
    """A 2D U-Net with the voxel trunk's widths, levels and taps."""

    def __init__(self, in_channels: int, c: Sequence[int]) -> None:
        super().__init__()
        self.stem = nn.Sequential(*(ContextBlock(channels, c[0]) for channels in (in_channels, c[0], c[0])))
        self.encoders = nn.ModuleList(DilatedBlock(c[i], c[i + 1]) for i in range(4))
        self.decoders = nn.ModuleList(UpBlock(c[i], c[7 - i], c[i + 1]) for i in range(4, 8))

    def run_to_tap(self, tap: int, image: Tensor, skips: list[Tensor]) -> Tensor:
        return walk_to_tap(
            tap,
            image,
            skips,
            lambda level, x: self.encoders[level](F.avg_pool2d(x, 3, stride=2, padding=1)),
            lambda level, x: self.decoders[3 - level](x, skips[level]),
        )


def _sample(image: Tensor, pixels: Tensor, level: int) -> Tensor:
    batch, _, height, width = image.shape
    return pixels_to_points(pixels, (batch, height, width), 2**level)(image.permute(0, 2, 3, 1).flatten(0, 2))


def _paint(points: Tensor, like: Tensor, pixels: Tensor, level: int) -> Tensor:
    size = (like.shape[0], like.shape[2], like.shape[3])
    return points_to_pixels(pixels, size, 2**level)(points).unflatten(0, size).permute(0, 3, 1, 2)


class RPVNet(MinkUNet):
    """Takes `MinkUNet`'s inputs, a range image (B, C, H, W) in multiples of 16, and each voxel's pixel (M, 2)."""

    def __init__(self, in_channels: int, image_channels: int, *args: Any, **kwargs: Any) -> None:
        """The other arguments are `MinkUNet`'s."""
        self.image_channels = image_channels
        super().__init__(in_channels, *args, **kwargs)

    def _add_branches(self, in_channels: int) -> None:
        self.range_net = RangeUNet(self.image_channels, self.trunk.widths)
        widths = [in_channels, self.trunk.widths[0], *self.trunk.tap_widths]
        self.point_layers = nn.ModuleList(point_layer(*pair) for pair in pairwise(widths))

    def forward(  # type: ignore[override]
        self, features: Tensor, coords: Tensor, image: Tensor, pixels: Tensor, packed: PackedGrid | None = None
    ) -> Logits:
        grids, pixels = pyramid(coords, packed), torch.cat([coords[:, :1], pixels], dim=1)
        voxel_skips: list[Tensor] = []
        image_skips: list[Tensor] = []
        features, image = self.standardise(features), self.range_net.stem(image)
        points = [self.trunk.run_stem(features, grids) + _sample(image, pixels, 0) + self.point_layers[0](features)]
        for tap, (before, after) in enumerate(pairwise((0, *TAP_LEVELS))):
            voxels = self.trunk.run_to_tap(tap, to_voxels(points[-1], grids, before), grids, voxel_skips)
            image = self.range_net.run_to_tap(tap, _paint(points[-1], image, pixels, before), image_skips)
            from_grids = to_points(voxels, grids, after) + _sample(image, pixels, after)
            points.append(from_grids + self.point_layers[tap + 1](points[-1]))
        return Logits(self.head(torch.cat(points[1:], dim=1)))
