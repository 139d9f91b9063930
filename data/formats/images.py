"""Reading photos as people really save them."""

import warnings
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps

from data.formats.tiff import tiff_pages
from engines.errors import InputError, warn

COMMON_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".ppm", ".pgm")
# Pillow only names the first six. PostScript runs Ghostscript, and `.pcd` today is a point cloud.
_UNDECODED = {"BUFR", "GRIB", "HDF5", "IPTC", "MPEG", "WMF", "EPS", "PCD"}
_DECODED = {end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN.keys() - _UNDECODED}
IMAGE_SUFFIXES = (
    *COMMON_SUFFIXES,
    *sorted({".heic", ".heif", ".hif", ".heics", ".heifs", ".mpo", *_DECODED} - {*COMMON_SUFFIXES}),
)
MAX_PIXELS = 170_000_000  # just under the size at which Pillow itself refuses

_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


class MissingDecoder(InputError):
    """Nothing is wrong with the file."""


def open_image(path: Path, upright: bool = True, at_least: int | None = None, page: int | None = None) -> Image.Image:
    """The first frame, or a TIFF's `page` from 0, in its stored mode, turned by its EXIF orientation if `upright`.

    With `at_least`, a JPEG may decode at a reduced size whose sides are still that long, which is much faster. A HEIC
    photo is always upright, since its decoder turns it.
    """
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is also turned.
        with path.open("rb") as file, _opened(file, path) as image:
            if page:
                image.seek(tiff_pages(path)[page].directory)
            elif page is None and _has_further_frames(image, path):
                warn(f"{path} has several pages or frames, and only the first is read. Save each as its own file.")
            if at_least:
                image.draft(None, (at_least, at_least))
            image.load()
            if upright:
                ImageOps.exif_transpose(image, in_place=True)
            return image
    except InputError:
        raise
    except MemoryError:
        raise MemoryError(f"{path} does not fit in memory when decoded. Shrink it or cut it into tiles.") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:  # decoders' words for a damaged file
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{path} is not a readable image ({cause}). Replace or remove it.") from error


def read_rgb(path: Path, upright: bool = True, at_least: int | None = None) -> Image.Image:
    return as_rgb(open_image(path, upright, at_least))


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def as_rgb(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it: 8-bit RGB, with transparency over white."""
    if is_deep(image):  # Pillow's own conversion clips these to white
        values = np.nan_to_num(np.array(image, np.float32), copy=False)
        levels = () if image.mode.startswith("I;16") else (1, 255)
        values /= next((white for white in levels if values.max(initial=0) <= white), 65535)
        image = Image.fromarray(np.rint(values.clip(0, 1, out=values) * 255).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgb, layer = Image.new("RGB", image.size, "white"), image if image.mode == "RGBA" else image.convert("RGBA")
    rgb.paste(layer, mask=layer)
    return rgb


def rgb_from(value: Any, upright: bool = True) -> Image.Image:
    """What `read_rgb` would give had `value` been saved: a PIL image, or an array or tensor.

    Arrays are (H, W), (H, W, C) or (C, H, W), with C of 1, 3 (RGB) or 4 (RGBA), of uint8, uint16 or 0..1.
    """
    if isinstance(value, Image.Image):
        return as_rgb(ImageOps.exif_transpose(value) if upright else value)
    pixels = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)) or not pixels.size:
        raise InputError(f"An array of shape {tuple(np.shape(value))} is no image. Give (H, W, 3), or a list of such.")
    white = {"u1": 255, "u2": 65535}.get(pixels.dtype.str[1:], 255 if pixels.dtype.kind in "iu" else 1)
    if pixels.dtype.kind not in "biuf" or not 0 <= pixels.min() <= pixels.max() <= white:
        raise InputError(f"An image of {pixels.dtype} must hold values in 0..{white}. Give uint8, not normalised.")
    if pixels.dtype != np.uint8:
        pixels = np.rint(pixels / white * 255).astype(np.uint8)
    return as_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def is_image(path: Path) -> bool:
    """By the file's header alone."""
    try:
        with path.open("rb") as file, _opened(file, path):
            return True
    except MissingDecoder:
        raise
    except (OSError, SyntaxError, ValueError):
        return False


def _has_further_frames(image: Image.Image, path: Path) -> bool:
    """Those of MPO and PSD are previews, depth maps and layers of the one picture."""
    if image.format == "TIFF":
        return len(tiff_pages(path)) > 1
    return getattr(image, "is_animated", False) and image.format not in ("MPO", "PSD")


def _opened(file: BinaryIO, path: Path) -> Image.Image:
    head = file.read(12)  # not the ending: phones and sync tools also save HEIC as `.jpg`
    is_heif = head[4:8] == b"ftyp" and head[8:] in _HEIF_BRANDS
    if is_heif and not _has_heif_decoder() and not path.name.lower().endswith(".avif"):
        raise MissingDecoder(f"{path} is a HEIC photo, which needs Stepkeel's 'heic' extra: pip install pillow-heif")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file)
        if image.width * image.height <= MAX_PIXELS:
            return image
    except Image.DecompressionBombError:
        pass
    raise InputError(f"{path} has over {MAX_PIXELS:,} pixels, the limit. Shrink it or cut it into tiles.")


@cache
def _has_heif_decoder() -> bool:
    try:
        import pillow_heif
    except ModuleNotFoundError:
        return False
    pillow_heif.register_heif_opener()
    return True
