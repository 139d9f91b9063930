"""Semantic segmentation networks, and their use on photos of any size."""

from collections.abc import Callable, Sequence
from itertools import pairwise, product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.image.backbones import Backbone

PIXELS_PER_FORWARD = 2**18


def _convolution(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    # Batch norm, because in eval mode it is local: a pixel's score does not depend on the tile around it.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    )


def _resized(features: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(features, like.shape[-2:], mode="bilinear")


class Segmenter(nn.Module):
    """A U-Net (Ronneberger et al., 2015) with added skips. RGB (B, 3, H, W) in 0..1 gives logits (B, C, H, W).

    Each of `widths` is a level at half the size of the last. A `backbone`'s last feature map joins the deepest
    level, so that it supplies the meaning and the U-Net the outlines. With `probe`, a linear classifier of that
    map is added to the logits: it learns in few steps, and leaves the U-Net only its errors to correct.
    """

    def __init__(
        self, num_classes: int, widths: Sequence[int], backbone: Backbone | None = None, probe: bool = False
    ) -> None:
        super().__init__()
        self.stem = _convolution(3, widths[0])
        self.down = nn.ModuleList(nn.Sequential(_convolution(a, b, 2), _convolution(b, b)) for a, b in pairwise(widths))
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in pairwise(widths))
        self.up = nn.ModuleList(_convolution(width, width) for width in widths[:-1])
        self.classify = nn.Conv2d(widths[0], num_classes, 1)
        self.backbone = backbone
        if backbone:
            self.adapt = _convolution(backbone.map_width, widths[-1], size=1)
        self.probe = nn.Conv2d(backbone.map_width, num_classes, 1) if backbone and probe else None
        if self.probe:
            nn.init.zeros_(self.probe.weight)

    def forward(self, images: Tensor) -> Tensor:
        levels = [self.stem((4 * images - 2).contiguous(memory_format=torch.channels_last))]
        for down in self.down:
            levels.append(down(levels[-1]))
        features = levels.pop()
        if self.backbone:
            meaning = self.backbone.feature_map(images)
            features = features + _resized(self.adapt(meaning), features)
        for skip, narrow, up in reversed(list(zip(levels, self.narrow, self.up, strict=True))):
            features = up(skip + _resized(narrow(features), skip))
        logits = self.classify(features)
        return logits + _resized(self.probe(meaning), logits) if self.probe else logits


def stacked_probabilities(
    model: Callable[[Tensor], Tensor], images: Tensor, tile: int, overlap: int, fixed_size: bool = False
) -> Tensor:
    """(B, C, H, W) float32 for (B, 3, H, W) uint8. Overlapping tiles fade into each other, which leaves no seam.

    Small tiles share a forward. With `fixed_size`, a side shorter than `tile` is padded, for networks of one size.
    """
    height, width = images.shape[-2:]
    rows, columns = min(tile, height), min(tile, width)
    corners = product(range(len(images)), _starts(height, tile, overlap), _starts(width, tile, overlap))
    windows = [(i, slice(None), slice(top, top + rows), slice(left, left + columns)) for i, top, left in corners]
    fade = _fade(rows, overlap, images.device)[:, None] * _fade(columns, overlap, images.device)
    count = max(PIXELS_PER_FORWARD // (tile**2 if fixed_size else rows * columns), 1)
    blended: Tensor | None = None
    for group in (windows[start : start + count] for start in range(0, len(windows), count)):
        pixels = torch.stack([images[window] for window in group]) / 255
        if fixed_size:
            pixels = F.pad(pixels, (0, tile - columns, 0, tile - rows), mode="replicate")
        faded = model(pixels)[:, :, :rows, :columns].float().softmax(1) * fade
        if blended is None:
            blended = faded.new_zeros(len(images), faded.shape[1], height, width)
        for window, probabilities in zip(group, faded, strict=True):
            blended[window] += probabilities
    assert blended is not None
    return blended.div_(blended.sum(1, keepdim=True))


def _starts(length: int, tile: int, overlap: int) -> list[int]:
    return [*range(0, length - tile, tile - overlap), max(length - tile, 0)]


def _fade(length: int, overlap: int, device: torch.device) -> Tensor:
    steps = torch.arange(1, length + 1, device=device)
    return (torch.minimum(steps, steps.flip(0)) / (overlap + 1)).clamp(max=1).square()
