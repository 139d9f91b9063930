"""Rasters: any number of bands at their own depth, read and written by windows through rasterio."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from data.formats.images import is_deep, open_image
from data.formats.orientation import as_upright
from data.formats.tiff import TIFF_SUFFIXES, tiff_pages
from engines.errors import InputError, warn
from engines.files import staged

Box = tuple[int, int, int, int]  # left, top, right, bottom, in pixels
Size = tuple[int, int]  # width, height

COLOURS = ("red", "green", "blue")

_JPEG_2000 = (".jp2", ".j2k")
_MOST_PIXELS_AT_ONCE = 2**24  # a larger TIFF is read by windows, even a plain photo
_BLOCK_CACHE_BYTES = 2**27  # GDAL's own default is a twentieth of the machine's memory
_SAMPLE_GRID, _SAMPLE_SIDE = 8, 32  # windows along each axis, and their side


@dataclass(frozen=True)
class Raster:
    """A file's header, or with `values`, an array (bands, H, W) in memory."""

    name: str
    size: Size
    dtype: np.dtype[Any]
    roles: tuple[str, ...]  # each band's, in GDAL's words: red, gray, alpha, palette, undefined ...
    no_data: float | None = None
    has_mask: bool = False  # stored beside the bands
    place: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the georeference, as rasterio takes it
    palette: NDArray[np.uint8] | None = field(default=None, compare=False)  # (entries, RGBA)
    values: NDArray[Any] | None = field(default=None, compare=False)
    address: str = ""  # what rasterio opens
    version: tuple[int, ...] = ()  # tells a rewritten file from the one that was opened

    @classmethod
    def of(cls, values: NDArray[Any], name: str) -> "Raster":
        """Three bands or more begin with red, green and blue."""
        known = COLOURS if len(values) >= 3 else ("gray",)
        roles = (*known, *["undefined"] * (len(values) - len(known)))
        return cls(name, (values.shape[2], values.shape[1]), values.dtype, roles, values=values)

    @classmethod
    def of_image(cls, image: Image.Image, name: str) -> "Raster":
        if image.mode not in ("L", "LA", "RGB", "RGBA") and not is_deep(image):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        raster = cls.of(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), name)
        return replace(raster, roles=(*raster.roles[:-1], "alpha")) if image.mode.endswith("A") else raster

    def read(self, box: Box, size: Size | None = None) -> NDArray[Any]:
        """(bands, h, w). A file is averaged down to `size` as it is read; an array ignores it."""
        left, top, right, bottom = box
        if self.values is not None:
            return self.values[:, top:bottom, left:right]
        with _opened(self.address, self.name) as file:
            from rasterio.enums import Resampling

            shape = size and (file.count, size[1], size[0])
            return file.read(window=((top, bottom), (left, right)), out_shape=shape, resampling=Resampling.average)

    def read_mask(self, box: Box, size: Size) -> NDArray[np.bool_]:
        """(h, w): where the stored mask says that there is data."""
        left, top, right, bottom = box
        with _opened(self.address, self.name) as file:
            return file.read_masks(1, window=((top, bottom), (left, right)), out_shape=size[::-1]) > 0

    def sample_boxes(self) -> list[Box]:
        """All of a small raster, or small windows spread over a large one."""
        if max(self.size) <= 2 * _SAMPLE_GRID * _SAMPLE_SIDE or self.values is not None:
            return [(0, 0, *self.size)]
        width, height = (min(side, _SAMPLE_SIDE) for side in self.size)
        lefts, tops = (
            np.linspace(0, room, _SAMPLE_GRID, dtype=int) for room in np.subtract(self.size, (width, height))
        )
        return [(left, top, left + width, top + height) for top, left in product(tops.tolist(), lefts.tolist())]


def size_of(box: Box) -> Size:
    return box[2] - box[0], box[3] - box[1]


def cut(box: Box, side: int) -> list[Box]:
    """The box in rows of nearly equal parts of at most `side` pixels each way."""
    left, top, right, bottom = box
    xs, ys = (
        np.linspace(start, end, -(-(end - start) // side) + 1).round().astype(int).tolist()
        for start, end in ((left, right), (top, bottom))
    )
    return [(xs[i], ys[j], xs[i + 1], ys[j + 1]) for j, i in product(range(len(ys) - 1), range(len(xs) - 1))]


def moved(box: Box, source: Box, target: Box) -> Box:
    """Where a box within `source` lies once that is stretched over `target`."""
    across, down = ((target[axis + 2] - target[axis]) / (source[axis + 2] - source[axis]) for axis in (0, 1))
    left, right = (target[0] + round((edge - source[0]) * across) for edge in box[::2])
    top, bottom = (target[1] + round((edge - source[1]) * down) for edge in box[1::2])
    return left, top, right, bottom


def sidecars(path: Path) -> tuple[Path, ...]:
    """The files beside a picture that place it on a map, or mask it."""
    stem, ending = os.path.splitext(path)  # noqa: PTH122  (asked of every file, and pathlib is slow)
    w = "W" if ending.isupper() else "w"
    names = (f"{stem}{ending[:2]}{ending[-1:]}{w}", f"{path}{w}", f"{stem}.wld", f"{path}.aux.xml", f"{path}.msk")
    return tuple(map(Path, filter(os.path.isfile, names)))


def is_raster(path: Path, page: int | None = None) -> bool:
    """Whether Pillow would lose something of it: a band, bits, a georeference, or the means to read a window."""
    name = path.name.lower()
    if name.endswith(_JPEG_2000) or (name.endswith((".png", ".jpg", ".jpeg", *TIFF_SUFFIXES)) and sidecars(path)):
        return True
    if pages := tiff_pages(path):
        found = pages[page or 0]
        return not found.is_photo or (math.prod(found.size) > _MOST_PIXELS_AT_ONCE and found.orientation == 1)
    if name.endswith(".png") and path.is_file():
        with path.open("rb") as file:
            header = file.read(26)
        return header.startswith(b"\x89PNG") and header[24:] in (b"\x10\2", b"\x10\4", b"\x10\6")  # 16 bits, not grey
    return False


def open_stored(
    path: Path, page: int | None = None, upright: bool = True, at_least: int | None = None
) -> Image.Image | Raster:
    """A decoded photo as `open_image` gives it, or a raster's header. `page` counts a TIFF's from 0."""
    if not is_raster(path, page):
        return open_image(path, upright, at_least, page)
    raster, pages = open_raster(path, page), tiff_pages(path)
    if page is None and len(pages) > 1:
        warn(f"{path} has several pages, and only the first is read. Pass its folder to get a line for each.")
    if upright and pages and not raster.place and (orientation := pages[page or 0].orientation) > 1:
        values = as_upright(raster.read((0, 0, *raster.size)), orientation)
        return replace(raster, size=(values.shape[2], values.shape[1]), values=values, has_mask=False)
    return raster


def open_raster(path: Path, page: int | None = None) -> Raster:
    address = f"GTIFF_DIR:{tiff_pages(path)[page].directory + 1}:{path.absolute()}" if page else str(path.absolute())
    with _opened(address, str(path)) as file:
        if len(set(file.dtypes)) > 1 or "complex" in file.dtypes[0]:
            raise InputError(f"{path} holds {', '.join(set(file.dtypes))}. Save its bands as real numbers of one type.")
        roles, status = tuple(role.name for role in file.colorinterp), path.stat()
        points, points_crs = file.gcps
        place = {"gcps": points, "crs": points_crs} if points else {"rpcs": file.rpcs} if file.rpcs else {}
        if file.crs or not file.transform.is_identity:
            place = {"crs": file.crs, "transform": file.transform}
        return Raster(
            str(path),
            (file.width, file.height),
            np.dtype(file.dtypes[0]),
            roles,
            no_data=file.nodata,
            has_mask=[flag.name for flag in file.mask_flag_enums[0]] == ["per_dataset"],
            place=place,
            palette=np.array([*file.colormap(1).values()], np.uint8) if roles[0] == "palette" else None,
            address=address,
            version=(status.st_ino, status.st_size, status.st_mtime_ns),
        )


@contextmanager
def class_raster(
    path: Path, size: Size, place: Mapping[str, Any], colours: NDArray[np.uint8], no_data: int
) -> Iterator[Callable[[Box, NDArray[np.uint8]], None]]:
    """A function that writes a window of classes into a tiled GeoTIFF with a colour table."""
    import rasterio

    layout = {"tiled": True, "blockxsize": 256, "blockysize": 256, "compress": "deflate", "bigtiff": "if_safer"}
    with staged(path) as partial, _gdal():
        with rasterio.open(partial, "w", "GTiff", *size, 1, dtype="uint8", nodata=no_data, **place, **layout) as file:
            file.write_colormap(1, dict(enumerate(map(tuple, colours.tolist()))))
            yield lambda box, classes: file.write(classes, 1, window=((box[1], box[3]), (box[0], box[2])))
        with rasterio.open(partial) as file:  # GDAL writes its last tiles on closing, and a failure there is silent
            for _, window in file.block_windows(1):
                file.read(1, window=window)


@contextmanager
def _gdal() -> Iterator[None]:
    import rasterio

    # Without the listing, which is slow in a large folder, GDAL looks for each sidecar by its name.
    with rasterio.Env(GDAL_CACHEMAX=_BLOCK_CACHE_BYTES, GDAL_DISABLE_READDIR_ON_OPEN=True), warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        warnings.simplefilter("ignore", rasterio.errors.NodataShadowWarning)
        yield


@contextmanager
def _opened(address: str, name: str) -> Iterator[Any]:
    """Opened for each use, since a handle can be neither shared with a loader's workers nor pickled."""
    import rasterio

    # Only these: a file named `.tif` may hold a VRT, which would have GDAL read other files and addresses.
    drivers = ["GTiff", "PNG", "JPEG", "JP2OpenJPEG"]
    try:
        with _gdal(), rasterio.io.DatasetReader(address, driver=drivers) as file:
            yield file
    except rasterio.errors.RasterioIOError as error:
        raise InputError(
            f"{name} is not a readable image ({error.__cause__ or error}). Replace or remove it."
        ) from error
