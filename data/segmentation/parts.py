"""The samples of a photo and its mask: each page of a TIFF, and each region of a large raster."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import groupby
from operator import le
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from data.formats.rasters import Box, Raster, cut, is_raster, open_stored
from data.formats.tiff import page_numbers, tiff_pages
from data.segmentation.folders import Pair
from data.segmentation.masks import IGNORED, MaskCoding
from engines.errors import InputError
from engines.files import content_digests

_HELD_OUT_SHARE = 0.1
_FILES_TO_HOLD_OUT_WHOLE = 10


class Part(NamedTuple):
    pair: Pair
    page: int | None = None  # from 0, in a TIFF that has several
    box: Box | None = None  # unset: all of it

    def __str__(self) -> str:
        return str(self.pair.photo)

    def open(self) -> Image.Image | Raster:
        """The photo, perhaps at a reduced size."""
        return open_stored(self.pair.photo, self.page, at_least=128)

    def name(self, root: Path) -> str:
        page = "" if self.page is None else f", page {self.page + 1}"
        region = f", at x={self.box[0]} y={self.box[1]}" if self.box else ""
        return f"{self.pair.photo.relative_to(root).as_posix()}{page}{region}"


def pages_of(pairs: Iterable[Pair]) -> Iterator[Part]:
    for pair in pairs:
        pages, masks = (page_numbers(path) if isinstance(path, Path) else [None] for path in pair)
        if len(pages) != len(masks):
            raise InputError(
                f"{pair.photo} has {len(pages)} page(s), and {pair.mask} has {len(masks)}. Give each a mask."
            )
        yield from (Part(pair, page) for page in pages)


def regions_of(parts: Iterable[Part], side: int, upright: bool, photos_too: bool = False) -> Iterator[Part]:
    """Rasters that are larger than `side` pixels, in regions that are not."""
    for part in parts:
        pair, page, box = part
        pages = () if box else tiff_pages(pair.photo)
        if (pages and max(pages[page or 0].size) <= side) or not (box or photos_too or is_raster(pair.photo, page)):
            yield part
            continue
        boxes = cut(box or (0, 0, *open_stored(pair.photo, page, upright).size), side)
        yield from (Part(pair, page, box) for box in boxes) if len(boxes) > 1 else [part]


def labelled(parts: Iterable[Part], coding: MaskCoding, upright: bool) -> Iterator[Part]:
    """Less the regions in which no pixel has a class."""
    for (pair, page), regions in groupby(parts, lambda part: part[:2]):
        open_mask = cache(partial(coding.open, pair.mask, upright, page))
        for part in regions:
            # A mask that is too small is left for reading, which names the two sizes.
            is_inside = part.box and all(map(le, part.box[2:], open_mask().size))
            if not (part.box and is_inside) or (open_mask().read(part.box) != IGNORED).any():
                yield part


def held_out_tenth(
    parts: Sequence[Part],
    root: Path,
    groups: Mapping[Path, str],
    hold_out: Callable[..., Any],
    keep: Callable[..., Any],
) -> tuple[list[Part], list[Part]]:
    """(train, val), by the task's `hold_out`. `keep` is `labelled`, and `groups` are the photos' by the user's key.

    Whole files are held out, unless there are so few that their pages and regions must serve.
    """
    photos = [part.pair.photo for part in parts]
    by_part = not groups and len(set(photos)) < min(_FILES_TO_HOLD_OUT_WHOLE, len(parts))

    def draw(candidates: list[int]) -> list[int]:
        if by_part:
            useful = set(keep(parts[index] for index in candidates))
            candidates = [index for index in candidates if parts[index] in useful]
        count = max(1, round(_HELD_OUT_SHARE * len(candidates))) if len(candidates) > 1 else 0
        return random.Random(0).sample(candidates, count)

    names = [part.name(root) for part in parts]
    if by_part:
        copies = [f"{content} {part[1:]}" for content, part in zip(content_digests(photos), parts, strict=True)]
        train, val = hold_out(names, draw, groups=copies)
    else:
        train, val = hold_out(names, draw, groups=[groups.get(photo) for photo in photos], files=photos)
    return [parts[index] for index in train], [parts[index] for index in val]
