"""Masks from COCO JSON (Lin et al., 2014), as CVAT, Label Studio and Roboflow export it: polygons or run lengths."""

import hashlib
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.formats.images import MAX_PIXELS
from data.formats.text import read_json
from data.split_names import split_named
from engines.errors import InputError

MAX_BYTES = 2**30
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, OverflowError)


@dataclass(eq=False)
class Outlines:
    """One photo's annotations."""

    source: Path
    name: str
    width: int
    height: int
    shapes: list[tuple[str, Any]] = field(default_factory=list)  # category, and COCO's `segmentation`
    boxes: list[list[float]] = field(default_factory=list)  # x, y, width, height of objects that have no shape

    def __str__(self) -> str:
        return f"{self.name} in {self.source}"

    def digest(self) -> bytes:
        return hashlib.sha256(repr((self.width, self.height, self.shapes, self.boxes)).encode()).digest()

    def draw(self, class_names: Sequence[str], uncovered: int, ignored: int) -> NDArray[np.uint8]:
        """(H, W) indices into `class_names`. Of shapes that overlap, the smaller lies on top."""
        from pycocotools import mask as run_lengths

        if unknown := [name for name, _ in self.shapes if name not in class_names]:
            raise InputError(f"{self} has the category '{unknown[0]}'. Add it to task.class_names.")
        classes = np.full((self.height, self.width), uncovered, np.uint8)
        try:
            for x, y, width, height in self.boxes:
                left, top, right, bottom = (max(round(edge), 0) for edge in (x, y, x + width, y + height))
                classes[top:bottom, left:right] = ignored
            encoded = [(self._encoded(shape), class_names.index(name)) for name, shape in self.shapes]
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pycocotools' use of NumPy 2
                for shape, index in sorted(encoded, key=lambda pair: -int(run_lengths.area(pair[0]))):
                    classes[run_lengths.decode(shape).astype(bool)] = index
        except _MALFORMED as error:
            raise InputError(f"{self} has a malformed annotation ({error}). Export it again.") from error
        return classes

    def _encoded(self, shape: Any) -> Any:
        from pycocotools import mask as run_lengths

        if isinstance(shape, dict):
            if list(shape["size"]) != [self.height, self.width]:
                raise ValueError(f"its size is {shape['size']}, not the photo's {[self.height, self.width]}")
            counts = _unpacked(shape["counts"]) if isinstance(shape["counts"], str) else shape["counts"]
            # pycocotools leaves the pixels past the last run as it found them in memory.
            if sum(counts) != self.height * self.width or min(counts) < 0:
                raise ValueError("its run lengths do not add up to the photo's size")
            return run_lengths.frPyObjects(shape | {"counts": counts}, self.height, self.width)
        corners = np.concatenate(shape).astype(float)
        if any(len(polygon) % 2 for polygon in shape) or not (abs(corners) < 4 * max(self.width, self.height)).all():
            raise ValueError("a polygon is not x, y pairs near the photo")
        return run_lengths.merge(run_lengths.frPyObjects(shape, self.height, self.width))


def _unpacked(text: str) -> list[int]:
    """The run lengths in COCO's compressed string, which pycocotools has no call to list.

    Counted from `0`, a character holds five bits of a signed number, lowest first, and a sixth if more follow.
    From the fourth on, a number is the difference from the last run of the same colour.
    """
    runs: list[int] = []
    if not re.fullmatch(r"[0-o]*[0-O]", text):
        raise ValueError("its run lengths are cut off, or not in COCO's code")
    for number in re.findall(r"[P-o]*[0-O]", text):
        value = sum(((ord(character) - ord("0")) % 32) << (5 * place) for place, character in enumerate(number))
        if number[-1] >= "@":  # the sign bit
            value -= 1 << (5 * len(number))
        runs.append(value + (runs[-2] if len(runs) > 2 else 0))
    return runs


@dataclass
class CocoFile:
    path: Path
    categories: list[str]  # those that some shape has, in the order of their ids
    photos: list[Outlines]

    @property
    def split_word(self) -> str:
        return _split_word(self.path)


def find_coco_files(root: Path, files: Sequence[Path], pattern: str | None) -> list[CocoFile]:
    """Those of `files` that match `pattern`; without one, every JSON file that turns out to be COCO's."""
    paths = [path for path in files if (path.match(pattern) if pattern else path.suffix.lower() == ".json")]
    found = [file for path in paths if (file := _read(path))]
    if pattern and not found:
        raise InputError(f"task.annotations: no COCO JSON file in {root} matches '{pattern}'. Correct the pattern.")
    if found and not any(file.categories for file in found):
        raise InputError(f"{found[0].path} has no polygons or masks. Export it for segmentation, not as boxes.")
    return found


def _read(path: Path) -> CocoFile | None:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 30} GiB, the limit for a COCO file. Split it.")
    stated = read_json(path)
    if not (isinstance(stated, dict) and {"images", "annotations", "categories"} <= stated.keys()):
        return None
    try:
        by_id = sorted(stated["categories"], key=lambda entry: entry["id"])
        names = {entry["id"]: unicodedata.normalize("NFC", str(entry["name"]).strip()) for entry in by_id}
        photos = {
            entry["id"]: Outlines(path, str(entry["file_name"]), int(entry["width"]), int(entry["height"]))
            for entry in stated["images"]
        }
        if len(photos) < len(stated["images"]) or len(names) < len(stated["categories"]):
            raise ValueError("two images or two categories have the same id")
        if not all(min(p.width, p.height) > 0 and p.width * p.height <= MAX_PIXELS for p in photos.values()):
            raise ValueError(f"an image's width and height give no pixels, or over {MAX_PIXELS:,}")
        for entry in stated["annotations"]:
            if "segments_info" in entry:
                raise ValueError("it is a panoptic file, whose masks are PNG files of instance ids")
            photo, shape = photos[entry["image_id"]], entry.get("segmentation")
            if isinstance(shape, list):  # pycocotools would read a polygon of two corners as a box
                polygons = shape if all(isinstance(part, list) for part in shape) else [shape]
                shape = [polygon for polygon in polygons if len(polygon) >= 6]
            if shape:
                photo.shapes.append((names[entry["category_id"]], shape))
            else:
                photo.boxes.append([float(value) for value in entry.get("bbox") or [0] * 4])
    except _MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not COCO instance segmentation ({cause}). Export it again.") from error
    used = {name for photo in photos.values() for name, _ in photo.shapes}
    return CocoFile(path, [name for name in dict.fromkeys(names.values()) if name in used], list(photos.values()))


def _split_word(path: Path) -> str:
    """`val2017` of `instances_val2017.json`; empty if the name has none."""
    return next(filter(split_named, re.split(r"[\s._-]+", path.stem)), "")


class PhotoIndex:
    """Finds the photo that a `file_name` means. Exports write it with too many folders, too few, or another disk's."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._by_name = defaultdict(list)
        for path in paths:
            self._by_name[self._parts(path.name)[0]].append(path)

    @staticmethod
    def _parts(name: str) -> list[str]:
        return unicodedata.normalize("NFC", name).lower().replace("\\", "/").split("/")[::-1]

    def find(self, name: str, source: Path) -> Path | None:
        """Among namesakes: the one whose folders fit the name, lie nearest to `source`, then have its split."""
        parts, split = self._parts(name), split_named(_split_word(source))

        def fit(path: Path) -> tuple[int, int, bool]:
            has_split = split is not None and split in map(split_named, path.parts[-3:-1])
            return _shared(parts, self._parts(path.as_posix())), _shared(source.parts, path.parts), has_split

        if parts[0] not in self._by_name:
            return None
        best, *others = sorted(self._by_name[parts[0]], key=fit, reverse=True)
        if others and fit(others[0]) == fit(best):
            raise InputError(f"{source} lists {name}, which may be {best} or {others[0]}. Write its folder there too.")
        return best


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    """How many leading items are equal."""
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
