"""Box formats and overlap. Leading axes broadcast."""

import torch
from torch import Tensor


def to_corners(boxes: Tensor) -> Tensor:
    """(cx, cy, w, h) -> (left, top, right, bottom)."""
    centres, sides = boxes.chunk(2, -1)
    return torch.cat([centres - sides / 2, centres + sides / 2], -1)


def from_corners(corners: Tensor) -> Tensor:
    low, high = corners.chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low], -1)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """GIoU (Rezatofighi et al., CVPR 2019) of (cx, cy, w, h) boxes."""
    (low1, high1), (low2, high2) = to_corners(first).chunk(2, -1), to_corners(second).chunk(2, -1)
    shared = _area((high1.minimum(high2) - low1.maximum(low2)).clamp(min=0))
    union = (_area(first[..., 2:]) + _area(second[..., 2:]) - shared).clamp(min=1e-9)
    hull = _area(high1.maximum(high2) - low1.minimum(low2)).clamp(min=1e-9)
    return shared / union - (hull - union) / hull
