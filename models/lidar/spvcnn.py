"""SPVCNN (Tang et al., 2020): MinkUNet with a point branch that keeps full resolution."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from models.lidar.layers import Logits, point_layer
from models.lidar.minkunet import TAP_LEVELS, MinkUNet, pyramid
from models.lidar.packing import PackedGrid
from models.lidar.transfer import to_points, to_voxels


class SPVCNN(MinkUNet):
    """Takes and returns what `MinkUNet` does."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        widths = [self.trunk.widths[0], *self.trunk.tap_widths]
        self.point_layers = nn.ModuleList(point_layer(*pair) for pair in pairwise(widths))

    def forward(self, features: Tensor, coords: Tensor, packed: PackedGrid | None = None) -> Logits:
        grids = pyramid(coords, packed)
        skips: list[Tensor] = []
        points = [self.trunk.run_stem(self.standardise(features), grids)]
        for tap, (before, after) in enumerate(pairwise((0, *TAP_LEVELS))):
            voxels = self.trunk.run_to_tap(tap, to_voxels(points[-1], grids, before), grids, skips)
            points.append(to_points(voxels, grids, after) + self.point_layers[tap](points[-1]))
        return Logits(self.head(torch.cat(points[1:], dim=1)))
