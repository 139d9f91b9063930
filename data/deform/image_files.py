"""The files of images and labels: scans, and pictures (PNG, JPEG, TIFF), which become 2D scans with pixels of one unit.

A picture's array is indexed (x, y) with y running down, as in ImageJ and ITK.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from data.formats import scans
from data.formats.images import as_rgb, open_image
from data.formats.scans import Grid, Volume
from data.formats.scans.grid import LPS_TO_RAS
from engines.errors import InputError

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")


@dataclass(frozen=True, eq=False)
class PictureGrid(Grid):
    """Dots per inch are ignored: they seldom describe the specimen, and a picture's mask seldom repeats them."""

    pixel_type: np.dtype[Any] = np.dtype(np.uint8)  # noqa: RUF009  (a dtype is immutable)
    picture_suffix: str = ".png"  # of outputs: never JPEG, which would lose detail and mix label ids
    is_turned: bool = False  # by its EXIF orientation, which ImageJ and ITK ignore


def is_picture(path: Path) -> bool:
    return path.name.lower().endswith(PICTURE_SUFFIXES) and not path.is_dir()


def with_parts(roles: Mapping[str, Path]) -> dict[str, Path]:
    """Files by role, with the other slices of a series that one file names, and a header's voxels."""
    found = dict(roles)
    for role, path in roles.items():
        with suppress(InputError):  # a landmark file, or a fault that reading will report
            parts = () if path.is_dir() or is_picture(path) else scans.scan_files(path)
            found |= {f"{role} {number}": part for number, part in enumerate(parts) if part != path}
    return found


def read_picture(path: Path) -> Volume:
    """Grey as it is stored, in 8, 16 or 32 bits; anything else as 8-bit RGB."""
    image, grid = _opened(path)
    is_grey = image.mode in ("L", "F") or image.mode.startswith("I")
    pixels = np.atleast_3d(np.asarray(image if is_grey else as_rgb(image)))
    values = np.nan_to_num(pixels.T.astype(np.float32, order="C"), nan=0, posinf=0, neginf=0)
    return Volume(values, replace(grid, pixel_type=pixels.dtype.newbyteorder("=")), source=str(path))


def read_values(path: Path, dims: int) -> Volume:
    return _of_dims(read_picture(path), dims) if is_picture(path) else scans.read_image(path, dims)


def read_ids(path: Path, image: Grid) -> Volume:
    """The labels of the image that lies on `image`. A picture's are its grey levels or palette indices."""
    if not is_picture(path):
        return scans.read_labels(path, len(image.shape), scan=image)
    picture, grid = _opened(path)
    pixels = np.atleast_3d(np.asarray(picture.convert("RGB") if picture.mode in ("RGBA", "LA") else picture))
    ids = pixels[..., 0]
    if picture.format == "JPEG" or (pixels != ids[..., None]).any() or (ids % 1).any() or ids.min() < 0:
        raise InputError(f"{path} does not hold exact label ids. Save them as a grey or palette PNG or TIFF.")
    if grid.shape != image.shape:
        raise InputError(f"{path} has {grid.shape} pixels and its image has {image.shape}. Give them one size.")
    return Volume(ids.T.astype(np.int32, order="C"), image, source=str(path))


def output_suffix(grid: Grid, pixel_type: np.dtype[Any] | None) -> str:
    """Of values on `grid`. `pixel_type` is theirs if they are a picture's."""
    if not isinstance(grid, PictureGrid) or pixel_type is None:
        return grid.suffix
    return grid.picture_suffix if pixel_type in (np.uint8, np.uint16) else ".tif"


def write_values(path: Path, values: NDArray[Any], grid: Grid, pixel_type: np.dtype[Any] | None) -> None:
    """(channels, *grid.shape), at a path that ends in `output_suffix`."""
    if not is_picture(path) or pixel_type is None:
        scans.write_volume(path, values[0] if len(values) == 1 else values, grid)
        return
    if pixel_type.kind != "f":
        values = values.round().clip(np.iinfo(pixel_type).min, np.iinfo(pixel_type).max)
    pixels = np.ascontiguousarray((values[0] if len(values) == 1 else values).T, pixel_type)
    Image.fromarray(pixels).save(path, compress_level=1)


def pixel_type_of(grid: Grid) -> np.dtype[Any] | None:
    return grid.pixel_type if isinstance(grid, PictureGrid) else None


def _opened(path: Path) -> tuple[Image.Image, PictureGrid]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    image = open_image(path)
    with Image.open(path) as stored:
        if stored.format == "TIFF" and getattr(stored, "n_frames", 1) > 1:
            raise InputError(f"{path} has several pages. Save one page alone, or the stack as NIfTI or NRRD.")
        is_turned = stored.getexif().get(ExifTags.Base.Orientation, 1) > 1
    suffix = ".tif" if path.suffix.lower().startswith(".tif") else ".png"
    return image, PictureGrid(image.size, LPS_TO_RAS, picture_suffix=suffix, is_turned=is_turned)


def _of_dims(picture: Volume, dims: int) -> Volume:
    if dims != 2:
        raise InputError(f"{picture.source} is a 2D picture, and the other images are 3D. Give a volume.")
    return picture
