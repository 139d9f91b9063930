"""Photos with their masks: whole for evaluation, and as augmented crops for training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from annotated_types import Ge, Interval
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from data.file_lists import fingerprint_files
from data.formats.rasters import Box, Size, sidecars
from data.image.bands import Bands
from data.image.pictures import Picture, as_array
from data.segmentation.masks import IGNORED, Mask, MaskCoding
from data.segmentation.parts import Part
from engines.errors import InputError
from engines.files import digest

_PHOTO_JITTER = 0.2
_SAME_GRID = 0.5  # pixels


@dataclass
class Augmentation:
    zoom: Annotated[float, Ge(1)] = 1.5  # by a factor between 1/zoom and zoom
    flip: bool = False  # left to right
    # By a factor within 1 ± these. Unset: 0.2 for photos, 0 for measured bands.
    brightness: Annotated[float, Interval(ge=0, lt=1)] | None = None
    contrast: Annotated[float, Interval(ge=0, lt=1)] | None = None


class MaskedPhoto:
    """The `box` of a picture and its mask. Rasters are read only as windows of them are asked for."""

    def __init__(self, picture: Picture, mask: Mask, box: Box) -> None:
        self.picture, self.mask, self.box = picture, mask, box

    def classes(self, box: Box) -> NDArray[np.uint8]:
        """(h, w), `IGNORED` also where the picture has no data."""
        classes, valid = self.mask.read(box), self.picture.valid(box)
        return classes if valid is None else np.where(valid, classes, np.uint8(IGNORED))


@dataclass
class MaskedPhotos:
    root: Path
    parts: Sequence[Part]
    coding: MaskCoding
    bands: Bands
    upright: bool = True

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, index: int) -> MaskedPhoto:
        pair, page, box = self.parts[index]
        picture, mask = self.bands.open(pair.photo, page, self.upright), self.coding.open(pair.mask, self.upright, page)
        if picture.size != mask.size:
            fix = "Save the mask at the photo's size."
            if picture.size == mask.size[::-1]:
                fix = f"If the EXIF rotation is the cause, set task.upright={str(not self.upright).lower()}."
            sizes = ("×".join(map(str, each.size)) for each in (mask, picture))
            raise InputError(f"{pair.mask} is {next(sizes)}, its photo {next(sizes)}. {fix}")
        if _offset(picture.place, mask.place, mask.size) > _SAME_GRID:
            raise InputError(f"{pair.mask} lies on another grid than {pair.photo}. Warp it onto the photo's.")
        return MaskedPhoto(picture, mask, box or (0, 0, *picture.size))

    def sample_name(self, index: int) -> str:
        return self.parts[index].name(self.root)

    def fingerprint(self) -> str:
        pairs = list(dict.fromkeys(part.pair for part in self.parts))
        files = fingerprint_files(self.root, (path for pair in pairs for path in pair if isinstance(path, Path)))
        drawn = b"".join(pair.mask.digest() for pair in pairs if not isinstance(pair.mask, Path))
        return files + digest(drawn)[:16] if drawn else files

    def files(self) -> list[Path]:
        """A COCO file's share is in the fingerprint, so that editing one split leaves the others as they were."""
        paths = dict.fromkeys(path for part in self.parts for path in part.pair if isinstance(path, Path))
        return [file for path in paths for file in (path, *sidecars(path))]


def _offset(photo: Mapping[str, Any], mask: Mapping[str, Any], size: Size) -> float:
    """How far the mask's corners lie from the photo's, in pixels; 0 unless both are on a map."""
    if not all(place.get("crs") and "transform" in place for place in (photo, mask)):
        return 0
    corners = np.array([[0, size[0], size[0]], [0, 0, size[1]], [1, 1, 1]])
    of_photo, of_mask = (np.reshape(tuple(place["transform"]), (3, 3)) for place in (photo, mask))
    return float(np.abs(np.linalg.solve(of_photo, of_mask @ corners) - corners).max())


class Crop(NamedTuple):
    pixels: Tensor  # (bands, size, size)
    classes: Tensor  # (size, size) uint8
    box: Box  # in the picture's pixels, with the padding
    is_flipped: bool


class RandomCrops:
    """Samples are (pixels, classes) of a `Crop`. Padding is ignored."""

    def __init__(self, photos: MaskedPhotos, size: int, scale: float, augment: Augmentation) -> None:
        self.photos, self.size, self.scale, self.augment = photos, size, scale, augment
        self.sample_name, self.fingerprint, self.files = photos.sample_name, photos.fingerprint, photos.files

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return self.crop(self.photos[index])[:2]

    def crop(self, photo: MaskedPhoto) -> Crop:
        augment, random, is_photo = self.augment, np.random, not self.photos.bands.low
        side = max(round(self.size / (self.scale * augment.zoom ** random.uniform(-1, 1))), 1)  # in the photo's pixels
        left, top, right, bottom = photo.box
        width, height = min(side, right - left), min(side, bottom - top)
        left, top = left + random.randint(right - left - width + 1), top + random.randint(bottom - top - height + 1)
        box = (left, top, left + width, top + height)
        columns, rows = (int(np.clip(round(length * self.size / side), 1, self.size)) for length in (width, height))

        pixels = as_array(photo.picture.planes(box, (columns, rows)))
        brightness, contrast = (
            _PHOTO_JITTER * is_photo if value is None else value for value in (augment.brightness, augment.contrast)
        )
        pixels *= 1 + random.uniform(-1, 1) * brightness
        pixels += (pixels - pixels.mean()) * (random.uniform(-1, 1) * contrast)
        padding = ((0, self.size - rows), (0, self.size - columns))
        pixels = np.pad(pixels.clip(0, 1) if is_photo else pixels, ((0, 0), *padding), "edge")
        labels = np.asarray(Image.fromarray(photo.classes(box)).resize((columns, rows), Image.Resampling.NEAREST))
        crop, classes = torch.from_numpy(pixels), torch.from_numpy(np.pad(labels, padding, constant_values=IGNORED))
        padded = (left, top, left + side, top + side)
        if augment.flip and random.random() < 0.5:
            return Crop(crop.flip(2), classes.flip(1), padded, True)
        return Crop(crop, classes, padded, False)
