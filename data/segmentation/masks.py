"""Reading segmentation masks: class ids as grey values or palette indices, or one colour per class."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from data.formats.rasters import Box, Raster, Size, cut, open_stored
from data.formats.tiff import page_numbers
from data.segmentation.coco import Outlines
from engines.errors import InputError

IGNORED = 255
_MAX_FOUND_COLOURS = 64
_COUNTED_MASKS = 512
_RAREST_SHARE = 1e-4  # a rarer class weighs no more than this one
_WINDOW_SIDE = 2048


@dataclass(frozen=True)
class Mask:
    size: Size
    read: Callable[[Box], NDArray[np.uint8]]  # (h, w) classes, `IGNORED` where there is none
    place: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class MaskCoding:
    """How stored values become classes. With neither `colours` nor `label_ids`, the values are the classes."""

    num_classes: int
    colours: Sequence[Sequence[int]] = ()  # each class's RGB
    label_ids: Sequence[Sequence[int]] = ()  # each class's stored ids; the rest are ignored
    ignore_labels: Sequence[int] = (IGNORED,)
    ignore_colours: Sequence[Sequence[int]] = ()
    class_names: Sequence[str] = ()  # what COCO's categories are matched to
    background: str | None = None  # the class of pixels that no COCO shape covers; unset: they are ignored
    section: str = "task"  # where the config has these keys, for messages

    def read(self, path: Path | Outlines, upright: bool = True) -> NDArray[np.uint8]:
        mask = self.open(path, upright)
        return mask.read((0, 0, *mask.size))

    def open(self, path: Path | Outlines, upright: bool = True, page: int | None = None) -> Mask:
        if isinstance(path, Outlines):
            uncovered = self.class_names.index(self.background) if self.background in self.class_names else IGNORED
            classes = path.draw(self.class_names, uncovered, IGNORED)
        elif isinstance(stored := open_stored(path, page, upright), Raster):
            return Mask(stored.size, partial(self._read_window, path, stored), stored.place)
        else:
            classes = self._decode(path, stored)
        return Mask((classes.shape[1], classes.shape[0]), partial(_sliced, classes))

    def _read_window(self, path: Path, raster: Raster, box: Box) -> NDArray[np.uint8]:
        return self._decode(path, _window(raster, box))

    def _decode(self, path: Path, image: Image.Image) -> NDArray[np.uint8]:
        if self.colours:
            return self._from_colours(path, _packed_colours(image))
        ids = _ids(image)
        if ids is None:
            raise InputError(f"{path} is a colour mask. List each class's colour in {self.section}.colours.")
        if self.label_ids:
            classes = np.full(ids.shape, IGNORED, np.uint8)
            for index, group in enumerate(self.label_ids):
                classes[np.isin(ids, group)] = index
            return classes
        ignored = np.isin(ids, self.ignore_labels)
        unknown = ids[~ignored & ((ids < 0) | (ids >= self.num_classes))]
        if len(unknown):
            raise InputError(
                f"{path} has the value {unknown[0]}, but the classes are 0 to {self.num_classes - 1}. Add a name to "
                f"task.class_names, list the value in {self.section}.ignore_labels, or map the values with "
                f"{self.section}.label_ids."
            )
        return np.where(ignored, np.uint8(IGNORED), ids).astype(np.uint8)

    def _from_colours(self, path: Path, packed: NDArray[np.int32]) -> NDArray[np.uint8]:
        table = {_pack(colour): index for index, colour in enumerate(self.colours)}
        table |= {_pack(colour): IGNORED for colour in self.ignore_colours} | {-1: IGNORED}
        known = np.array(sorted(table))
        places = np.searchsorted(known, packed).clip(max=len(known) - 1)
        unknown = packed[known[places] != packed]
        if len(unknown):
            raise InputError(
                f"{path} has the colour {_unpack(unknown[0])}, which is in neither {self.section}.colours nor "
                f"{self.section}.ignore_colours. Add it, or save the mask without smoothing or lossy compression."
            )
        return np.array([table[key] for key in known], np.uint8)[places]


def survey_masks(
    paths: Iterable[Path], ignore_labels: Sequence[int], ignore_colours: Sequence[Sequence[int]], section: str = "task"
) -> tuple[int, list[list[int]]]:
    """The number of classes that the masks hold, and their colours if they are colour masks."""
    ids: set[int] = set()
    colours: set[int] = set()
    in_colour = False
    for path, image in _windows(paths):
        values = _ids(image)
        in_colour |= values is None
        if values is not None:
            ids.update(np.unique(values).tolist())
        if image.mode in ("RGB", "RGBA"):
            colours.update(np.unique(_packed_colours(image)).tolist())
        if in_colour and len(colours) > _MAX_FOUND_COLOURS:
            raise InputError(
                f"With {path}, the masks have over {_MAX_FOUND_COLOURS} colours. Save them without smoothing or lossy "
                f"compression, or list the classes' colours in {section}.colours."
            )
    if in_colour:
        found = [_unpack(colour) for colour in sorted(colours - {-1, *map(_pack, ignore_colours)})]
        return len(found), found
    labels = ids - set(ignore_labels)
    if not 1 <= max(labels, default=0) < IGNORED:
        raise InputError(
            f"The masks hold the values {sorted(ids)[:10]}, and {list(ignore_labels)} are ignored; classes must be "
            f"numbered from 0 to at most 254. Map them with {section}.label_ids: [[0],[255]] for black-and-white masks."
        )
    return max(labels) + 1, []


def balancing_weights(
    masks: Sequence[tuple[Path | Outlines, int | None]], coding: MaskCoding, power: float
) -> list[float]:
    """Each class's share of the pixels to the minus `power`, scaled to a mean of 1 over the labelled pixels.

    `masks` come with their pages.
    """
    spread = (coding.open(path, page=page) for path, page in masks[:: -(-len(masks) // _COUNTED_MASKS)])
    windows = (mask.read(box) for mask in spread for box in cut((0, 0, *mask.size), _WINDOW_SIDE))
    pixels = np.sum([np.bincount(classes.ravel(), minlength=IGNORED + 1) for classes in windows], axis=0)
    counts = pixels[: coding.num_classes]
    if not counts.any():
        raise InputError(f"Masks such as {masks[0][0]} label no pixel. Check task.label_ids and task.ignore_labels.")
    shares = counts / counts.sum()
    weights = np.maximum(shares, _RAREST_SHARE) ** -power
    return (weights / (weights @ shares)).round(4).tolist()


def _sliced(classes: NDArray[np.uint8], box: Box) -> NDArray[np.uint8]:
    return classes[box[1] : box[3], box[0] : box[2]]


def _windows(paths: Iterable[Path]) -> Iterator[tuple[Path, Image.Image]]:
    for path in paths:
        for stored in (open_stored(path, page) for page in page_numbers(path)):
            if isinstance(stored, Raster):
                yield from ((path, _window(stored, box)) for box in cut((0, 0, *stored.size), _WINDOW_SIDE))
            else:
                yield path, stored


def _window(raster: Raster, box: Box) -> Image.Image:
    """As Pillow would have read it, with `IGNORED` for no data."""
    values = raster.read(box)
    if len(values) in (3, 4) and raster.dtype == np.uint8:
        return Image.fromarray(values.transpose(1, 2, 0))
    if len(values) > 1 and raster.roles[1:] != ("alpha",):
        raise InputError(
            f"{raster.name} has {len(values)} bands. Save a mask as one band of classes, or 8-bit colours."
        )
    # GIS tools call 0 "no data" when they burn polygons into an empty raster, where it is the background.
    ids, missing = values[0], ~np.isfinite(values[0]) | (values[0] == (raster.no_data or np.nan))
    if raster.palette is not None:
        image = Image.fromarray(np.where(missing, IGNORED, ids).astype(np.uint8))
        colours = raster.palette[:256].copy()
        colours[IGNORED:, 3] = 0 if missing.any() else colours[IGNORED:, 3]
        image.putpalette(colours.tobytes(), "RGBA")
        return image
    ids = np.where(missing, np.uint8(IGNORED), ids)
    if raster.dtype.kind == "f" and (ids % 1).any():
        raise InputError(f"{raster.name} holds fractions. Save it with whole classes, resampled by nearest neighbour.")
    return Image.fromarray(ids if ids.dtype == np.uint8 else ids.astype(np.int32))


def _ids(image: Image.Image) -> NDArray[Any] | None:
    """None for a colour mask. Editors often save grey values as RGB."""
    if image.mode == "1":
        return np.asarray(image).astype(np.uint8)
    values = np.asarray(image)
    if values.ndim == 2:
        return values
    if image.mode in ("LA", "PA") or (values[..., :3] == values[..., :1]).all():
        return values[..., 0]
    return None


def _packed_colours(image: Image.Image) -> NDArray[np.int32]:
    """(H, W) 0xRRGGBB, or -1 where the mask is fully transparent."""
    red, green, blue, alpha = (np.asarray(band, np.int32) for band in image.convert("RGBA").split())
    return np.where(alpha == 0, -1, red << 16 | green << 8 | blue)


def _pack(colour: Sequence[int]) -> int:
    return colour[0] << 16 | colour[1] << 8 | colour[2]


def _unpack(packed: int) -> list[int]:
    return list(int(packed).to_bytes(3))
