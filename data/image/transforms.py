"""From a photo of any shape to the square that a classifier sees."""

import math
import random
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from annotated_types import Interval
from PIL import Image
from torch import Tensor


@dataclass
class Augmentation:
    min_area: Annotated[float, Interval(gt=0, le=1)] = 0.35  # smallest crop, as a share of the largest square
    rotation: float = 0.0  # degrees, either way
    shift: float = 0.0  # share of the side, either way
    flip: bool = True  # left to right
    brightness: float = 0.2  # gain varies by this much, either way


def _to_tensor(image: Image.Image) -> Tensor:
    """(3, H, W) in 0..1."""
    return torch.from_numpy(np.asarray(image, dtype=np.float32) / 255).permute(2, 0, 1)


def centre_view(image: Image.Image, size: int) -> Tensor:
    side = min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return _to_tensor(image.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side)))


def random_view(image: Image.Image, size: int, augment: Augmentation) -> Tensor:
    """Draws from Python's global generator, which the engine seeds for each sample."""
    side = min(image.size) * math.sqrt(random.uniform(augment.min_area, 1))
    stretch = (4 / 3) ** random.uniform(-0.5, 0.5)
    width, height = min(side * stretch, image.width), min(side / stretch, image.height)
    left, top = random.random() * (image.width - width), random.random() * (image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    view = image.resize((size, size), Image.Resampling.BILINEAR, box)
    if augment.rotation or augment.shift:
        right, down = (round(random.uniform(-1, 1) * augment.shift * size) for _ in range(2))
        view = view.rotate(random.uniform(-1, 1) * augment.rotation, Image.Resampling.BILINEAR, translate=(right, down))
    if augment.flip and random.random() < 0.5:
        view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return _to_tensor(view).mul_(1 + random.uniform(-1, 1) * augment.brightness).clamp_(0, 1)
