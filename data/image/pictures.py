"""A photo or raster as a network takes it: bands scaled to about 0..1, window by window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from data.formats.rasters import Box, Raster, Size, size_of

# One RGB image, or an image of floats for each band. Pillow resizes and turns both alike.
Planes = list[Image.Image]

_LARGEST_VALUE = 1e30  # beyond it lie only floats' usual marks for no data
_FARTHEST = 64  # from the training data's range, in lengths of it: a hot pixel must not overflow half precision


def as_array(planes: Planes) -> NDArray[np.float32]:
    """(bands, H, W)."""
    if planes[0].mode == "RGB":
        return (np.asarray(planes[0], np.float32) / np.float32(255)).transpose(2, 0, 1)
    return np.stack([np.asarray(plane) for plane in planes])


def scaled(size: Size, factor: float) -> Size:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def as_shown(pixels: NDArray[np.float32]) -> NDArray[np.uint8]:
    """(H, W, 3) to look at, from (bands, H, W): the first three bands, or the first in grey."""
    shown = pixels[:3] if len(pixels) >= 3 else pixels[[0, 0, 0]]
    return np.rint(shown.clip(0, 1) * 255).astype(np.uint8).transpose(1, 2, 0)


@dataclass
class Photo:
    """8-bit RGB, in memory."""

    image: Image.Image
    opacity: Image.Image | None = None
    place: Mapping[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> Size:
        return self.image.size

    def planes(self, box: Box, size: Size) -> Planes:
        return [self.image.resize(size, Image.Resampling.BILINEAR, box)]

    def whole(self, at_least: int) -> Planes:
        return [self.image]

    def valid(self, box: Box) -> NDArray[np.bool_] | None:
        return None if self.opacity is None else np.asarray(self.opacity.crop(box)) > 0


@dataclass
class ScaledRaster:
    raster: Raster
    indices: Sequence[int]  # of the bands that are used, from 0
    alpha: int | None  # the band that is transparency
    low: Sequence[float] = (0,)  # the values that become 0 and 1: each used band's, or one for all
    high: Sequence[float] = (255,)
    is_photo: bool = False  # as a viewer shows it: three bands, over white

    @property
    def size(self) -> Size:
        return self.raster.size

    @property
    def place(self) -> Mapping[str, Any]:
        return self.raster.place

    def planes(self, box: Box, size: Size) -> Planes:
        full = size_of(box)
        values, opacity = self.read(box, (min(full[0], 2 * size[0]), min(full[1], 2 * size[1])))
        low, high = (np.array(ends, np.float32)[:, None, None] for ends in (self.low, self.high))
        values -= low
        values /= high - low
        values[np.isnan(values)] = 0.5
        values.clip(-_FARTHEST, _FARTHEST, out=values)
        if opacity is not None:
            values *= opacity
            values += (1 - opacity) * (1 if self.is_photo else 0.5)
        return [Image.fromarray(band).resize(size, Image.Resampling.BILINEAR) for band in values]

    def whole(self, at_least: int) -> Planes:
        """Shrunk, while each side stays that long."""
        shrink = min(at_least / min(self.size), 1)
        return self.planes((0, 0, *self.size), scaled(self.size, shrink))

    def valid(self, box: Box) -> NDArray[np.bool_] | None:
        """(h, w), or None where the raster cannot lack data."""
        raster = self.raster
        is_full = self.alpha is None and raster.no_data is None and not raster.has_mask and raster.dtype.kind != "f"
        opacity = None if is_full and raster.palette is None else self.read(box)[1]
        return None if opacity is None else opacity > 0

    def read(self, box: Box, size: Size | None = None) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
        """The used bands' values, NaN where one has none, and the opacity (h, w), which is 0 where all have none."""
        raster, alpha = self.raster, self.alpha
        has_palette = raster.palette is not None
        stored = raster.read(box, None if has_palette else size)  # a palette's indices cannot be averaged
        missing: NDArray[np.bool_] | np.bool_ = np.False_
        if raster.no_data is not None:
            missing = stored[[0] if has_palette else list(self.indices)] == raster.no_data
        if raster.palette is not None:
            stored, alpha = raster.palette.T[:, stored[0]], 3
        with np.errstate(over="ignore"):
            values = stored[list(self.indices)].astype(np.float32)
        unusable = np.False_ if raster.dtype == np.uint8 or raster.no_data == 0 else missing  # one band may be dark
        if raster.dtype.kind == "f":
            unusable = unusable | ~(np.abs(values) < _LARGEST_VALUE)
            missing = missing | unusable
        if unusable.any():
            values[unusable] = np.nan
        opacities: list[Any] = [~missing.all(axis=0)] if missing.any() else []
        if raster.has_mask:
            opacities.append(raster.read_mask(box, (values.shape[2], values.shape[1])))
        if alpha is not None:  # only 8 bits have one meaning: deeper files mark the opaque with 1, 255 or 65535
            opacities.append(stored[alpha] / np.float32(255) if stored.dtype == np.uint8 else stored[alpha] > 0)
        return values, np.prod(opacities, axis=0, dtype=np.float32) if opacities else None

    def sample(self) -> NDArray[np.float32]:
        """(bands, N) values from all over the raster, where it has data."""
        parts = (self.read(box) for box in self.raster.sample_boxes())
        return np.hstack([v.reshape(len(v), -1) if opacity is None else v[:, opacity > 0] for v, opacity in parts])


Picture = Photo | ScaledRaster
