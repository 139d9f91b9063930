"""Which bands a model takes and how they are scaled: learnt from the training data, and held to ever after."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from data.formats.images import as_rgb, is_deep, open_image, rgb_from
from data.formats.rasters import COLOURS, Raster, open_stored
from data.image.pictures import Photo, Picture, ScaledRaster
from engines.errors import InputError

T = TypeVar("T")

MAX_BANDS = 512

_SURVEYED_PICTURES, _SURVEYED_VALUES = 64, 2**14  # in all, and of each band of each
_PERCENTILES = (1, 99)
_BYTES, _INTEGERS, _FLOATS = "8-bit values", "integers of 16 bits or more", "floats"


@dataclass(frozen=True)
class Bands:
    """A fact of a run. With no `low`, the model takes photos: 8-bit RGB, as a viewer shows them."""

    low: Sequence[float] = ()  # the value of each band that becomes 0 ...
    high: Sequence[float] = ()  # ... and 1; values beyond are kept
    depth: str = _BYTES
    chosen: Sequence[int] = ()  # the files' bands, from 1; empty: all, with red, green and blue first
    has_transparency: bool = True  # whether a band that files call alpha is that, and no measurement
    no_data: float | None = None  # for files that state none
    flattens: bool = False  # Pillow turns whatever it can open into 8-bit RGB, and a TIFF is its first page

    @property
    def count(self) -> int:
        return len(self.low) or 3

    def __str__(self) -> str:
        ranges = ", ".join(f"{low:g} to {high:g}" for low, high in list(zip(self.low, self.high, strict=True))[:12])
        return f"{self.count} band(s) of {self.depth}, scaled from {ranges}" if self.low else "8-bit RGB"

    def open(self, path: Path, page: int | None = None, upright: bool = True, at_least: int | None = None) -> Picture:
        stored = open_stored(path, page, upright, at_least)
        if self.flattens and isinstance(stored, Raster) and (stored.dtype != np.uint8 or stored.roles != COLOURS):
            return Photo(as_rgb(open_image(path, upright, page=page)), place=stored.place)
        return self.picture(stored, str(path))

    def from_memory(self, value: Any, upright: bool = True) -> Picture:
        """A PIL image, or an array or tensor: (H, W), (H, W, bands) or (bands, H, W)."""
        if isinstance(value, Image.Image):
            return self.picture(ImageOps.exif_transpose(value) if upright else value, "The image")
        if not self.low:
            return Photo(rgb_from(value))
        values = np.atleast_3d(value.detach().cpu() if hasattr(value, "detach") else value)
        if values.ndim != 3 or values.dtype.kind not in "iuf" or not values.size:
            raise InputError(f"An array of shape {values.shape} is no image. Give (H, W, bands), or a list of such.")
        is_last = values.shape[2] == self.count or values.shape[2] <= values.shape[0] != self.count
        return self.picture(Raster.of(values.transpose(2, 0, 1) if is_last else values, "The array"), "The array")

    def picture(self, stored: Image.Image | Raster, name: str) -> Picture:
        if isinstance(stored, Image.Image):
            if not self.low and (self.flattens or not (is_deep(stored) or self.no_data is not None)):
                is_masked = stored.has_transparency_data and not self.flattens
                return Photo(as_rgb(stored), _alpha_plane(stored) if is_masked else None)
            stored = Raster.of_image(stored, name)
        if not self.low:
            raster = self._with_no_data(stored)
            return _as_photo(raster) if raster.values is not None else _file_as_photo(raster)
        picture = self._unscaled(stored)
        if len(picture.indices) != self.count or _depth(stored) != self.depth:
            raise InputError(
                f"{name} has {len(picture.indices)} band(s) of {_depth(stored)}, but the model takes {self.count} of "
                f"{self.depth}. Save it as the training data is saved."
            )
        return replace(picture, low=self.low, high=self.high)

    def _with_no_data(self, raster: Raster) -> Raster:
        return raster if raster.no_data is not None else replace(raster, no_data=self.no_data)

    def _unscaled(self, raster: Raster) -> ScaledRaster:
        roles, alpha = _roles(raster), _alpha(raster)
        if max(self.chosen, default=0) > len(roles):
            raise InputError(f"{raster.name} has {len(roles)} band(s), but task.bands is {list(self.chosen)}.")
        is_band = alpha is not None and (alpha + 1 in self.chosen if self.chosen else alpha < len(self.low))
        alpha = alpha if self.has_transparency and not is_band else None
        indices = [number - 1 for number in self.chosen] or [index for index in _in_order(roles) if index != alpha]
        return ScaledRaster(self._with_no_data(raster), indices, alpha)


def survey_bands(
    read: Callable[[T], Image.Image | Raster],
    samples: Sequence[T],
    chosen: Sequence[int] = (),
    no_data: float | None = None,
) -> Bands:
    """From an even spread of the training samples. `chosen` and `no_data` are the user's keys."""
    rasters, errors, any_raster = [], [], False
    for index in np.unique(np.linspace(0, len(samples) - 1, _SURVEYED_PICTURES, dtype=int)):
        try:
            stored = read(samples[index])
        except InputError as error:  # left for training to meet, which may be allowed to skip it
            errors.append(error)
            continue
        any_raster |= isinstance(stored, Raster)
        rasters.append(stored if isinstance(stored, Raster) else _thinned(stored, str(samples[index])))
    if not rasters:
        raise errors[0]
    shares = [_opaque_or_clear(raster) for raster in rasters if _alpha(raster) is not None]
    bands = Bands(chosen=chosen, has_transparency=not shares or bool(np.mean(shares) >= 0.5), no_data=no_data)
    found = [bands._unscaled(raster) for raster in rasters]
    kinds = {(len(each.indices), _depth(each.raster)): each for each in found}
    is_colour = all(count in (1, 3) for count, _ in kinds) or (len(kinds) > 1 and not any_raster)
    if not chosen and is_colour and any(depth == _BYTES for _, depth in kinds):
        return Bands(no_data=no_data)
    if len(kinds) > 1:
        first, second = (
            f"{each.raster.name} has {count} band(s) of {depth}" for (count, depth), each in [*kinds.items()][:2]
        )
        raise InputError(f"{first}, but {second}. Save them alike, or choose the bands that all have with task.bands.")
    if len(found[0].indices) > MAX_BANDS:
        raise InputError(f"{rasters[0].name} has over {MAX_BANDS} bands, the limit. Choose some with task.bands.")
    random = np.random.default_rng(0)
    sampled = (each.sample() for each in found)
    values = np.hstack([sample[:, random.permutation(sample.shape[1])[:_SURVEYED_VALUES]] for sample in sampled])
    depth, roles = _depth(rasters[0]), _roles(rasters[0])
    # 8-bit colours stay as they are, which is how a pretrained backbone knows them.
    ranges = [
        (0.0, 255.0) if depth == _BYTES and roles[index] in COLOURS else _range(band, index, rasters[0].name)
        for index, band in zip(found[0].indices, values, strict=True)
    ]
    return replace(bands, low=[low for low, _ in ranges], high=[high for _, high in ranges], depth=depth)


def _range(values: NDArray[np.float32], index: int, example: str) -> tuple[float, float]:
    values = values[~np.isnan(values)]
    if not values.size:
        raise InputError(f"Band {index + 1} has no data in pictures such as {example}. Leave it out with task.bands.")
    low, high = np.percentile(values, _PERCENTILES).tolist()
    if low == high:  # most of the band is one value
        low, high = float(values.min()), float(values.max())
    return low, high if high > low else low + max(abs(low), 1)


def _alpha_plane(image: Image.Image) -> Image.Image:
    return (image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A")


def _thinned(image: Image.Image, name: str) -> Raster:
    size = (min(image.width, 128), min(image.height, 128))
    return Raster.of_image(image.resize(size, Image.Resampling.NEAREST), name)


def _depth(raster: Raster) -> str:
    return _BYTES if raster.dtype == np.uint8 else _FLOATS if raster.dtype.kind == "f" else _INTEGERS


def _roles(raster: Raster) -> tuple[str, ...]:
    return raster.roles if raster.palette is None else COLOURS


def _alpha(raster: Raster) -> int | None:
    return len(raster.roles) - 1 if raster.roles[-1] == "alpha" and raster.palette is None else None


def _in_order(roles: Sequence[str]) -> list[int]:
    colours = [roles.index(colour) for colour in COLOURS] if set(COLOURS) <= set(roles) else []
    return colours + [index for index in range(len(roles)) if index not in colours]


def _opaque_or_clear(raster: Raster) -> float:
    """The share of the last band that is. GDAL calls any fourth 8-bit band alpha, near infrared too."""
    marks = [0, 255, 1 if raster.dtype.kind == "f" else np.iinfo(raster.dtype).max]
    return float(np.mean([np.isin(raster.read(box)[-1], marks).mean() for box in raster.sample_boxes()]))


def _as_photo(raster: Raster) -> ScaledRaster:
    roles, alpha = _roles(raster), _alpha(raster)
    indices = [index for index in _in_order(roles) if index != alpha]
    if len(indices) not in (1, 3) and not set(COLOURS) <= set(roles):
        raise InputError(
            f"{raster.name} has {len(indices)} bands and does not say which are red, green and blue, but the model "
            "takes photos. Save those three, or train on such rasters."
        )
    is_transparency = alpha is not None and _opaque_or_clear(raster) >= 0.5
    photo = ScaledRaster(raster, (indices * 3)[:3], alpha if is_transparency else None, is_photo=True)
    if raster.dtype == np.uint8:
        return photo
    values, white = photo.sample(), 1 if raster.dtype.kind == "f" else 65535
    darkest, brightest = np.nanmin(values, initial=0), np.nanmax(values, initial=0)
    if darkest < 0 or brightest > white or (white > 1 and (brightest < 4096 or raster.place)):
        raise InputError(
            f"{raster.name} holds {_depth(raster)} up to {brightest:g}, but the model takes photos, whose white is "
            "known. Save it with 8 bits, or train on such rasters alone."
        )
    return replace(photo, high=(white,))


_file_as_photo = lru_cache(maxsize=256)(_as_photo)  # it samples the raster, and training opens it for every crop
