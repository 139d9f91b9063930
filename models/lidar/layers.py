"""What the point cloud networks have in common."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn


class Logits(NamedTuple):
    """Class scores along dimension 1. Class 0 means "ignore": it is never a target and never predicted."""

    main: Tensor
    auxiliary: tuple[Tensor, ...] = ()  # heads that exist for the loss; computed in training mode only


class RowNorm(nn.BatchNorm1d):
    """Batch norm over (N, C) rows that survives a nearly empty scan, by using the running statistics for it."""

    def forward(self, rows: Tensor) -> Tensor:
        if len(rows) > 1:
            return super().forward(rows)
        return F.batch_norm(rows, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


def point_layer(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_channels, out_channels), RowNorm(out_channels), nn.ReLU(inplace=True))


def image_layer(in_channels: int, out_channels: int, kernel: int = 3, dilation: int = 1, stride: int = 1) -> nn.Module:
    padding = dilation * (kernel - 1) // 2
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel, stride, padding, dilation, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.LeakyReLU(inplace=True),
    )
