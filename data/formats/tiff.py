"""A TIFF's pages and their tags, read without decoding a pixel."""

import os
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from PIL import TiffImagePlugin

TIFF_SUFFIXES = (".tif", ".tiff")

_WIDTH, _HEIGHT, _BITS, _PHOTOMETRIC, _ORIENTATION, _SAMPLES, _PLANAR, _FORMAT = 256, 257, 258, 262, 274, 277, 284, 339
_SUBFILE, _OVERVIEW_OR_MASK = 254, 0b101
_GEO_TAGS = {33550, 33922, 34264, 34735, 42113, 50844}  # scale, tie points, matrix, keys, no-data, RPC
_PHOTO_KINDS = {(0, 1), (1, 1), (3, 1), (2, 3), (6, 3), (8, 3), (5, 4)}  # photometric, samples: grey to CMYK


class Page(NamedTuple):
    directory: int  # its place among all the file's directories, from 0
    size: tuple[int, int]  # width and height, as stored
    orientation: int  # as in EXIF
    is_photo: bool  # 8-bit grey, palette or colour, and nothing else: no further band, georeference or no-data value


def page_numbers(path: Path) -> Sequence[int | None]:
    """From 0 for a TIFF of several pages, and `[None]` for any other file. Quick enough to ask of a whole dataset."""
    if not path.name.lower().endswith(TIFF_SUFFIXES):
        return [None]
    with suppress(OSError, KeyError, struct.error), path.open("rb") as file:
        order = {b"II*\0": "<", b"MM\0*": ">"}[file.read(4)]
        file.seek(*struct.unpack(f"{order}I", file.read(4)))
        file.seek(12 * struct.unpack(f"{order}H", file.read(2))[0], os.SEEK_CUR)
        if file.read(4) == bytes(4):  # no directory follows the first
            return [None]
    return range(count) if (count := len(tiff_pages(path))) > 1 else [None]


def tiff_pages(path: Path) -> tuple[Page, ...]:
    """Overviews and masks are no pages. Empty for another kind of file, or one that cannot be read."""
    if not path.name.lower().endswith(TIFF_SUFFIXES):
        return ()
    try:
        status = path.stat()
        return _pages(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except (OSError, SyntaxError, ValueError, KeyError, TypeError, OverflowError, struct.error):
        return ()  # decoding it will say what is wrong


@lru_cache(maxsize=256)
def _pages(path: Path, version: tuple[int, ...]) -> tuple[Page, ...]:
    pages: list[Page] = []
    seen: set[int] = set()
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        header = file.read(16)
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if header[2:3] == b"+" else header[:8])  # + is BigTIFF
        while tags.next and tags.next not in seen:
            seen.add(tags.next)
            file.seek(tags.next)
            tags.load(file)
            if not (pages and tags.get(_SUBFILE, 0) & _OVERVIEW_OR_MASK):
                pages.append(
                    Page(len(seen) - 1, (tags[_WIDTH], tags[_HEIGHT]), tags.get(_ORIENTATION, 1), _is_photo(tags))
                )
    return tuple(pages)


def _is_photo(tags: Any) -> bool:
    is_unsigned_byte = max(tags.get(_BITS, (1,))) <= 8 and set(tags.get(_FORMAT, (1,))) == {1}
    is_known_kind = (tags.get(_PHOTOMETRIC, 0), tags.get(_SAMPLES, 1)) in _PHOTO_KINDS and tags.get(_PLANAR, 1) == 1
    return is_unsigned_byte and is_known_kind and _GEO_TAGS.isdisjoint(tags)
