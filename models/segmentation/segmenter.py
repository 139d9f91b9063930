"""The semantic segmentation network."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.image.backbones import Backbone


def _convolution(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    # Batch norm, because in eval mode it is local: a pixel's score does not depend on the tile around it.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    )


def _resized(features: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(features, like.shape[-2:], mode="bilinear")


class Segmenter(nn.Module):
    """A U-Net (Ronneberger et al., 2015) with added skips. (B, bands, H, W) in about 0..1 gives logits (B, C, H, W).

    Each of `widths` is a level at half the size of the last. A `backbone`'s last feature map joins the deepest
    level, so that it supplies the meaning and the U-Net the outlines. With `probe`, a linear classifier of that
    map is added to the logits: it learns in few steps, and leaves the U-Net only its errors to correct.
    """

    def __init__(
        self,
        num_classes: int,
        widths: Sequence[int],
        backbone: Backbone | None = None,
        probe: bool = False,
        bands: int = 3,
    ) -> None:
        super().__init__()
        self.stem = _convolution(bands, widths[0])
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

    def forward(self, images: Tensor, meaning: Tensor | None = None) -> Tensor:
        """`meaning` is the backbone's feature map of the images, where it is at hand already."""
        levels = [self.stem((4 * images - 2).contiguous(memory_format=torch.channels_last))]
        for down in self.down:
            levels.append(down(levels[-1]))
        features = levels.pop()
        if self.backbone:
            meaning = self.backbone.feature_map(images) if meaning is None else meaning
            features = features + _resized(self.adapt(meaning), features)
        for skip, narrow, up in reversed(list(zip(levels, self.narrow, self.up, strict=True))):
            features = up(skip + _resized(narrow(features), skip))
        logits = self.classify(features)
        return logits + _resized(self.probe(meaning), logits) if self.probe else logits
