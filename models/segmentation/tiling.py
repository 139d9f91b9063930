"""A segmentation network on pictures of any size, in overlapping tiles that fade into each other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

Box = tuple[int, int, int, int]  # left, top, right, bottom

PIXELS_PER_FORWARD = 2**18


@dataclass(frozen=True)
class Tiling:
    model: Callable[[Tensor], Tensor]
    tile: int
    overlap: int
    fixed_size: bool = False  # a side shorter than `tile` is padded, for networks of one size

    def probabilities(self, images: Tensor) -> Tensor:
        """(B, C, H, W) float32 for (B, bands, H, W). Small tiles share a forward, whichever image they are from."""
        height, width = images.shape[-2:]
        rows, columns = min(self.tile, height), min(self.tile, width)
        corners = product(range(len(images)), self._starts(height), self._starts(width))
        windows = [(i, slice(None), slice(top, top + rows), slice(left, left + columns)) for i, top, left in corners]
        fade = self._fade(rows, images.device)[:, None] * self._fade(columns, images.device)
        count = max(PIXELS_PER_FORWARD // (self.tile**2 if self.fixed_size else rows * columns), 1)
        blended: Tensor | None = None
        for group in (windows[start : start + count] for start in range(0, len(windows), count)):
            pixels = torch.stack([images[window] for window in group])
            if self.fixed_size:
                pixels = F.pad(pixels, (0, self.tile - columns, 0, self.tile - rows), mode="replicate")
            faded = self.model(pixels)[:, :, :rows, :columns].float().softmax(1) * fade
            if blended is None:
                blended = faded.new_zeros(len(images), faded.shape[1], height, width)
            for window, probabilities in zip(group, faded, strict=True):
                blended[window] += probabilities
        assert blended is not None
        return blended.div_(blended.sum(1, keepdim=True))

    def blocks(
        self, read: Callable[[Box], Tensor], width: int, height: int, most_columns: int
    ) -> Iterator[tuple[Box, Tensor]]:
        """The same probabilities (C, h, w), block by block, of an image that `read` gives windows of.

        It goes down one strip of the image at a time, and holds one row of its tiles. A tile that reaches into two
        strips is computed for both.
        """
        stride, rows, tops = self.tile - self.overlap, min(self.tile, height), self._starts(height)
        strip = max(most_columns // stride, 1) * stride
        for left in range(0, width, strip):
            right = min(left + strip, width)
            starts = [start for start in self._starts(width) if left - self.tile < start < right]
            carried = None
            for top, bottom in zip(tops, [*tops[1:], height], strict=True):
                row = self.probabilities(read((starts[0], top, min(starts[-1] + self.tile, width), top + rows))[None])
                row = row[0, :, :, left - starts[0] : right - starts[0]].mul_(self._fade(rows, row.device)[:, None])
                if carried is not None:
                    row[:, : carried.shape[1]] += carried
                done, carried = row[:, : bottom - top], row[:, bottom - top :].clone()
                yield (left, top, right, bottom), done.div_(done.sum(0))

    def _starts(self, length: int) -> list[int]:
        return [*range(0, length - self.tile, self.tile - self.overlap), max(length - self.tile, 0)]

    def _fade(self, length: int, device: torch.device) -> Tensor:
        steps = torch.arange(1, length + 1, device=device)
        return (torch.minimum(steps, steps.flip(0)) / (self.overlap + 1)).clamp(max=1).square()


def resampled(maps: Tensor, box: tuple[float, float, float, float], size: tuple[int, int]) -> Tensor:
    """The `box` of (C, H, W), in fractions of its cells, bilinearly at `size` (width, height). Edges repeat."""
    for axis, start, end, count in ((1, box[1], box[3], size[1]), (2, box[0], box[2], size[0])):
        last = maps.shape[axis] - 1
        places = (start + (torch.arange(count, device=maps.device) + 0.5) * ((end - start) / count) - 0.5).clamp(
            0, last
        )
        before = places.long()
        weights = (places - before).view(-1, *[1] * (2 - axis))
        maps = maps.index_select(axis, before).lerp_(maps.index_select(axis, (before + 1).clamp(max=last)), weights)
    return maps
