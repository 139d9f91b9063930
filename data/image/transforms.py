"""From a picture of any shape to the square that a classifier sees."""

import math
import random
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Annotated

import torch
from annotated_types import Interval
from PIL import Image
from torch import Tensor

from data.image.pictures import Picture, as_array

_BILINEAR = Image.Resampling.BILINEAR
_PHOTO_BRIGHTNESS = 0.2


@dataclass
class Augmentation:
    min_area: Annotated[float, Interval(gt=0, le=1)] = 0.35  # of the part that is enlarged
    margin: Annotated[float, Interval(ge=0, lt=1)] = 0.3  # the rest is squeezed to this share of its size; 0 crops it
    rotation: float = 0.0  # degrees, either way
    shift: float = 0.0  # share of the side, either way
    flip: bool = False  # left to right
    brightness: float | None = None  # gain varies by this much; unset: 0.2 for photos, 0 for measured bands


@dataclass(frozen=True)
class Square:
    """Views (bands, size, size) of the whole picture, stretched, or else of its central square."""

    size: int
    whole: bool = True

    @property
    def decode_size(self) -> int:
        return 2 * self.size  # leaves detail for the most enlarged parts

    def plain(self, picture: Picture) -> Tensor:
        planes = picture.whole(self.decode_size)
        (width, height), (columns, rows) = planes[0].size, self._extent(planes[0])
        left, top = (width - columns) / 2, (height - rows) / 2
        box = (left, top, left + columns, top + rows)
        return torch.from_numpy(as_array([plane.resize((self.size, self.size), _BILINEAR, box) for plane in planes]))

    def random(self, picture: Picture, augment: Augmentation, is_photo: bool) -> Tensor:
        """Draws from Python's global generator, which the engine seeds for each sample."""
        planes = picture.whole(self.decode_size)
        (width, height), (columns, rows) = planes[0].size, self._extent(planes[0])
        share, stretch = math.sqrt(random.uniform(augment.min_area, 1)), (4 / 3) ** random.uniform(-0.5, 0.5)
        across = self._pieces(width, min(columns * share * stretch, width), augment.margin)
        down = self._pieces(height, min(rows * share / stretch, height), augment.margin)
        views = [Image.new(plane.mode, (self.size, self.size)) for plane in planes]
        for (left, right, x, x_end), (top, bottom, y, y_end) in product(across, down):
            for view, plane in zip(views, planes, strict=True):
                view.paste(plane.resize((x_end - x, y_end - y), _BILINEAR, (left, top, right, bottom)), (x, y))
        if augment.rotation or augment.shift:
            right, lower = (round(random.uniform(-1, 1) * augment.shift * self.size) for _ in range(2))
            angle = random.uniform(-1, 1) * augment.rotation
            views = [view.rotate(angle, _BILINEAR, translate=(right, lower)) for view in views]
        pixels = torch.from_numpy(as_array(views))
        if augment.flip and random.random() < 0.5:
            pixels = pixels.flip(2)
        brightness = _PHOTO_BRIGHTNESS * is_photo if augment.brightness is None else augment.brightness
        pixels.mul_(1 + random.uniform(-1, 1) * brightness)
        return pixels.clamp_(0, 1) if is_photo else pixels

    def _extent(self, plane: Image.Image) -> tuple[int, int]:
        return plane.size if self.whole else (min(plane.size),) * 2

    def _pieces(self, length: int, enlarged: float, margin: float) -> list[tuple[float, float, int, int]]:
        """Along one axis: where each piece starts and ends in the picture, and in the view."""
        start = random.random() * (length - enlarged)
        end = min(start + enlarged, length)
        before, after = (math.ceil(rest / length * margin * self.size) for rest in (start, length - end))
        edges = [(0.0, 0), (start, before), (end, self.size - after), (float(length), self.size)]
        return [(first, last, x, x_end) for (first, x), (last, x_end) in pairwise(edges) if x_end > x]
