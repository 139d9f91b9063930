"""Reading photos as people really save them."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from data.input_errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".ppm", ".pgm")
MAX_PIXELS = 170_000_000  # just under the size at which Pillow itself refuses


def open_image(path: Path, upright: bool = True, at_least: int | None = None) -> Image.Image:
    """The decoded first frame in its stored mode, turned by its EXIF orientation unless `upright` is off.

    With `at_least`, a JPEG may decode at a reduced size whose sides are still that long, which is much faster.
    """
    too_large = InputError(f"{path} has over {MAX_PIXELS:,} pixels, the limit. Shrink it or cut it into tiles.")
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is also turned.
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            path.open("rb") as file,
            Image.open(file) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if at_least:
                image.draft(None, (at_least, at_least))
            image.load()
            return ImageOps.exif_transpose(image) if upright else image.copy()
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises all three for damaged files
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{path} is not a readable image ({cause}). Replace or remove it.") from error


def read_rgb(path: Path, upright: bool = True, at_least: int | None = None) -> Image.Image:
    return as_rgb(open_image(path, upright, at_least))


def as_rgb(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it: 8-bit RGB, with transparency over white."""
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion clips these to white
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode.startswith("I;16") else next((w for w in (1, 255) if values.max() <= w), 65535)
        image = Image.fromarray(np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
