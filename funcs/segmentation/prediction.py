"""A picture's probabilities and classes, block by block, so that memory does not grow with it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from data.formats.rasters import Box, Size, cut, moved, size_of
from data.image.pictures import Picture, as_array, scaled
from models.segmentation.tiling import PIXELS_PER_FORWARD, Tiling, resampled

_MOST_VALUES = 2**25  # floats in hand at once: a block's probabilities, and its pixels as they are being scaled
_MOST_ENLARGED = 2**23  # probabilities at the picture's own size


class Block(NamedTuple):
    box: Box  # in the picture's own pixels
    scores: Tensor  # (C, h, w) over it, at the size that the network saw

    def classes(self) -> Iterator[tuple[Box, Tensor]]:
        """(h, w) uint8 at the picture's own size, in pieces."""
        left, top, right, bottom = self.box
        count, rows, columns = self.scores.shape
        across, down = columns / (right - left), rows / (bottom - top)
        for box in cut(self.box, math.isqrt(_MOST_ENLARGED // count)):
            x, y, x_end, y_end = box[0] - left, box[1] - top, box[2] - left, box[3] - top
            if across == down == 1:
                scores = self.scores[:, y:y_end, x:x_end]
            else:
                scores = resampled(
                    self.scores, (x * across, y * down, x_end * across, y_end * down), (x_end - x, y_end - y)
                )
            yield box, scores.max(dim=0).indices.byte()


@dataclass(frozen=True)
class BlockPredictor:
    tiling: Tiling
    scale: float
    values_per_pixel: int
    device: torch.device

    @classmethod
    def of(cls, task: Any, model: Callable[[Tensor], Tensor]) -> "BlockPredictor":
        s, sees_regions = task.settings, bool(task.facts["cached_weights"])
        tile = s.tile or (s.region if sees_regions else s.crop if s.backbone else 1024)
        tiling = Tiling(model, tile, int(tile * s.tile_overlap), fixed_size=bool(s.backbone) and not sees_regions)
        copies = 2 if s.scale >= 1 else 4
        return cls(tiling, s.scale, len(task.facts["class_names"]) + copies * task.bands.count, task.device)

    def blocks(self, picture: Picture, box: Box | None = None) -> Iterator[Block]:
        """They cover the `box`, or the picture, once."""
        box = box or (0, 0, *picture.size)
        width, height = size = scaled(size_of(box), self.scale)
        if self._fits(size):
            yield Block(box, self.tiling.probabilities(self._read(picture, box, size)[None])[0])
            return

        def read(part: Box) -> Tensor:
            return self._read(picture, moved(part, (0, 0, *size), box), (part[2] - part[0], part[3] - part[1]))

        most_columns = _MOST_VALUES // (self.values_per_pixel * min(self.tiling.tile, height))
        for part, scores in self.tiling.blocks(read, width, height, most_columns):
            x, y, x_end, y_end = own = moved(part, (0, 0, *size), box)
            if x < x_end and y < y_end:
                yield Block(own, scores)

    def blocks_of_each(self, pictures: Sequence[Picture]) -> Iterator[Iterator[Block]]:
        """Small pictures of one size share a forward."""
        for whole, alike in groupby(pictures, lambda picture: picture.size):
            box: Box = (0, 0, whole[0], whole[1])
            size, group = scaled(whole, self.scale), list(alike)
            if (count := PIXELS_PER_FORWARD // math.prod(size)) < 2:
                yield from map(self.blocks, group)
                continue
            for start in range(0, len(group), count):
                pixels = torch.stack([self._read(picture, box, size) for picture in group[start : start + count]])
                yield from (iter([Block(box, scores)]) for scores in self.tiling.probabilities(pixels))

    def _fits(self, size: Size) -> bool:
        return max(size) <= self.tiling.tile or math.prod(size) * self.values_per_pixel <= _MOST_VALUES

    def _read(self, picture: Picture, box: Box, size: Size) -> Tensor:
        return torch.from_numpy(as_array(picture.planes(box, size))).to(self.device)
