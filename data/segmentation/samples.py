"""Photos with their masks: whole for evaluation, and as augmented crops for training."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from annotated_types import Ge, Interval
from PIL import Image
from torch import Tensor

from data.file_lists import fingerprint_files
from data.formats.images import read_rgb
from data.segmentation.folders import Pair
from data.segmentation.masks import IGNORED, MaskCoding
from engines.errors import InputError
from engines.files import digest


@dataclass
class Augmentation:
    zoom: Annotated[float, Ge(1)] = 1.5  # by a factor between 1/zoom and zoom
    flip: bool = True  # left to right
    brightness: Annotated[float, Interval(ge=0, lt=1)] = 0.2  # by a factor within 1 ± this, as is contrast
    contrast: Annotated[float, Interval(ge=0, lt=1)] = 0.2


def as_tensor(photo: Image.Image, scale: float = 1.0) -> Tensor:
    """(3, H, W) uint8, resized by `scale`."""
    size = max(round(photo.width * scale), 1), max(round(photo.height * scale), 1)
    return torch.from_numpy(np.array(photo.resize(size, Image.Resampling.BILINEAR))).permute(2, 0, 1)


class MaskedPhotos:
    """Samples are (photo (3, h, w) uint8 resized by `scale`, mask (H, W) uint8 at its own size)."""

    def __init__(self, root: Path, pairs: Sequence[Pair], coding: MaskCoding, scale: float, upright: bool) -> None:
        self.root, self.pairs, self.coding, self.scale, self.upright = root, pairs, coding, scale, upright

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        photo, mask = self.read(index)
        return as_tensor(photo, self.scale), torch.from_numpy(np.array(mask))

    def read(self, index: int) -> tuple[Image.Image, Image.Image]:
        pair = self.pairs[index]
        photo, mask = read_rgb(pair.photo, self.upright), Image.fromarray(self.coding.read(pair.mask, self.upright))
        if photo.size != mask.size:
            fix = "Save the mask at the photo's size."
            if photo.size == mask.size[::-1]:
                fix = f"If the EXIF rotation is the cause, set task.upright={str(not self.upright).lower()}."
            raise InputError(
                f"{pair.mask} is {mask.width}×{mask.height}, its photo {photo.width}×{photo.height}. {fix}"
            )
        return photo, mask

    def sample_name(self, index: int) -> str:
        return str(self.pairs[index].photo)

    def fingerprint(self) -> str:
        files = fingerprint_files(self.root, (part for pair in self.pairs for part in pair if isinstance(part, Path)))
        drawn = b"".join(pair.mask.digest() for pair in self.pairs if not isinstance(pair.mask, Path))
        return files + digest(drawn)[:16] if drawn else files


class RandomCrops:
    """Samples are (crop (3, size, size) float in 0..1, mask (size, size) uint8). Padding is ignored."""

    def __init__(self, photos: MaskedPhotos, size: int, augment: Augmentation) -> None:
        self.photos, self.size, self.augment = photos, size, augment
        self.sample_name, self.fingerprint = photos.sample_name, photos.fingerprint

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        photo, mask = self.photos.read(index)
        augment, random = self.augment, np.random
        zoom = self.photos.scale * augment.zoom ** random.uniform(-1, 1)
        side = max(round(self.size / zoom), 1)  # in the photo's pixels
        width, height = min(side, photo.width), min(side, photo.height)
        left, top = random.randint(photo.width - width + 1), random.randint(photo.height - height + 1)
        box = (left, top, left + width, top + height)
        columns, rows = (int(np.clip(round(length * self.size / side), 1, self.size)) for length in (width, height))

        pixels = np.asarray(photo.resize((columns, rows), Image.Resampling.BILINEAR, box), np.float32) / 255
        pixels *= 1 + random.uniform(-1, 1) * augment.brightness
        pixels += (pixels - pixels.mean()) * (random.uniform(-1, 1) * augment.contrast)
        padding = ((0, self.size - rows), (0, self.size - columns))
        crop = torch.from_numpy(np.pad(pixels.clip(0, 1), (*padding, (0, 0)), "edge")).permute(2, 0, 1)
        labels = np.asarray(mask.resize((columns, rows), Image.Resampling.NEAREST, box))
        classes = torch.from_numpy(np.pad(labels, padding, constant_values=IGNORED))
        return (crop.flip(2), classes.flip(1)) if augment.flip and random.random() < 0.5 else (crop, classes)
