"""CENet (Cheng, Han and Xiao, 2022), which segments the range image, and the vote that carries it back to points."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.lidar.layers import Logits, image_layer

_STAGES = ((3, 1), (4, 2), (6, 2), (3, 2))  # (blocks, stride)


class BasicBlock(nn.Module):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            image_layer(channels, channels, stride=stride),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            self.shortcut = nn.Sequential(
                nn.Conv2d(channels, channels, 1, stride, bias=False), nn.BatchNorm2d(channels)
            )

    def forward(self, image: Tensor) -> Tensor:
        return F.leaky_relu(self.body(image) + self.shortcut(image))


class CENet(nn.Module):
    """A range image (B, C, H, W) gives logits (B, outputs, H, W), and three auxiliary ones of the same shape."""

    def __init__(self, in_channels: int, outputs: int, width: float = 1.0) -> None:
        super().__init__()
        channels = int(128 * width)
        self.stem = nn.Sequential(
            *(image_layer(*pair) for pair in pairwise([in_channels, channels // 2, channels, channels]))
        )
        self.stages = nn.ModuleList(
            nn.Sequential(*(BasicBlock(channels, 1 if index else stride) for index in range(blocks)))
            for blocks, stride in _STAGES
        )
        self.head = nn.Sequential(
            image_layer(5 * channels, 2 * channels),
            image_layer(2 * channels, channels),
            nn.Conv2d(channels, outputs, 1),
        )
        self.auxiliary_heads = nn.ModuleList(nn.Conv2d(channels, outputs, 1) for _ in _STAGES[1:])

    def forward(self, image: Tensor) -> Logits:
        levels = [self.stem(image.contiguous(memory_format=torch.channels_last))]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        levels[2:] = [F.interpolate(x, image.shape[2:], mode="bilinear", align_corners=True) for x in levels[2:]]
        logits = self.head(torch.cat(levels, dim=1))
        if not self.training:
            return Logits(logits)
        return Logits(logits, tuple(head(x) for head, x in zip(self.auxiliary_heads, levels[2:], strict=True)))


def neighbour_vote(
    probabilities: Tensor,
    pixel_ranges: Tensor,
    point_pixels: Tensor,
    point_ranges: Tensor,
    neighbours: int = 5,
    window: int = 5,
    cutoff: float = 1.0,
) -> Tensor:
    """Each point's share of votes (N, C), from the pixels around its own that are closest to it in range.

    Without it, a point hidden behind another in the same pixel takes that point's class (Milioto et al., 2019).
    `probabilities` is (H, W, C); `pixel_ranges` (H, W), in metres, is infinite where empty; `point_pixels` is (N,), as
    flat indices. A point's own pixel settles ties, and decides alone when no pixel lies within `cutoff` metres.
    """
    height, width, _ = probabilities.shape
    steps = torch.arange(window, device=point_pixels.device) - window // 2
    rows = (point_pixels // width)[:, None, None] + steps[:, None]
    columns = (point_pixels % width)[:, None, None] + steps
    around = (rows.clamp(0, height - 1) * width + columns % width).flatten(1)  # (N, window²)
    beyond_edge = ((rows < 0) | (rows >= height)).expand(-1, -1, window).flatten(1)
    gaps = (pixel_ranges.flatten()[around] - point_ranges[:, None]).abs().masked_fill(beyond_edge, torch.inf)
    gaps, closest = gaps.topk(neighbours, dim=1, largest=False)

    by_pixel = probabilities.flatten(0, 1)
    choices = by_pixel.argmax(dim=1)[around.gather(1, closest)]
    votes = (0.5 * by_pixel[point_pixels]).scatter_add_(1, choices, (gaps <= cutoff).to(by_pixel.dtype))
    return votes / votes.sum(dim=1, keepdim=True)
