"""Arrays turned between a photo's stored pixels and its upright view."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from data.formats.tiff import tiff_pages

# EXIF orientation -> what undoes it: the axes to flip, then whether to swap them.
_TO_STORED = {
    2: ([-1], False), 3: ([-2, -1], False), 4: ([-2], False), 5: ([], True), 6: ([-1], True), 7: ([-2, -1], True),
    8: ([-2], True),
}  # fmt: skip


def exif_orientation(photo: Path, page: int | None = None) -> int:
    """1 to 8, where 1 means that the photo is stored upright."""
    if pages := tiff_pages(photo):
        orientation = pages[page or 0].orientation
    elif photo.suffix.lower() in (".jp2", ".j2k"):  # Pillow cannot open all of these
        orientation = 1
    else:
        with Image.open(photo) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in _TO_STORED else 1


def as_stored(upright: NDArray[Any], orientation: int) -> NDArray[Any]:
    """For (..., H, W)."""
    axes, swap = _TO_STORED.get(orientation, ([], False))
    flipped = np.flip(upright, tuple(axes))
    return flipped.mT if swap else flipped


def as_upright(stored: NDArray[Any], orientation: int) -> NDArray[Any]:
    axes, swap = _TO_STORED.get(orientation, ([], False))
    return np.flip(stored.mT if swap else stored, tuple(axes))
