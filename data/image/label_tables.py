"""One labels table: which of its columns name the images, the labels and the splits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from data.formats.tables import HEADER_SEARCH_ROWS, Row, Sheet, column_names, read_sheet
from data.formats.text import encoding_advice
from data.image.image_tree import ImageTree, Key
from data.image.json_tables import read_json_sheet
from data.split_names import SplitChoice, split_named
from engines.errors import InputError

MAX_BYTES = 256 * 2**20
_SAMPLE_ROWS = 1000
_VAGUE_COLUMNS = ("id", "idcode", "name")  # may as well count the rows
# Without underscores, and best first: tables often have both a file name and a running id.
_IMAGE_COLUMNS = (
    "filename", "filenames", "filepath", "filepaths", "fname", "imagepath", "imgpath", "path", "file", "imagefile",
    "imagename", "imgname", "image", "images", "img", "photo", "imageid", "imgid", "imageindex", *_VAGUE_COLUMNS,
)  # fmt: skip
_LABEL_COLUMNS = (
    "label", "labels", "labelname", "classname", "class", "classes", "category", "categories", "tags", "tag",
    "findinglabels", "species", "breed", "diagnosis", "dx", "target", "classid", "labelid", "categoryid",
)  # fmt: skip
_SPLITS_IF_YES_OR_NO = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("val", "train")),
    **dict.fromkeys(("istrain", "istraining"), ("train", "test")),
    "istest": ("test", "train"),
}
_SPLIT_COLUMNS = ("split", "subset", "partition", "set", "dataset", "usage", "phase", *_SPLITS_IF_YES_OR_NO)
_NOTE_COLUMNS = ("note", "notes", "remark", "remarks", "comment", "comments", "unnamed:0")
_YES, _NO = re.compile(r"1([.,]0*)?(e\+?0+)?|true|yes|x", re.I), re.compile(r"0([.,]0*)?(e\+?0+)?|false|no", re.I)
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")


@dataclass(frozen=True)
class LayoutKeys:
    """The keys under `task` that settle what a folder leaves open."""

    labels: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    label_separator: str | None = None
    multi_label: bool | None = None
    splits: SplitChoice = field(default_factory=SplitChoice)


class Entry(NamedTuple):
    line: int
    name: str
    label: str | tuple[str, ...]  # a cell as written, or the names of the columns that are ticked
    split: str


class NoLabels(InputError):
    """The table names images, and nothing in it is plainly their label."""


class LabelTable:
    def __init__(self, path: Path, tree: ImageTree, keys: LayoutKeys) -> None:
        self.path, self._tree, self._keys = path, tree, keys
        self.folder: Key = "/".join(path.parent.parts[len(tree.root.parts) :]) if tree.root in path.parents else ""
        sheet = read_json_sheet(path, MAX_BYTES) if path.suffix.lower() in (".json", ".jsonl") else self._sheet()
        self._rows = list(sheet.body())
        width = max((len(row.cells) for row in self._rows), default=0)
        self._header = [""] * width if sheet.header_index is None else sheet.rows[sheet.header_index].cells
        self._rows = [row._replace(cells=row.cells + [""] * (len(self._header) - len(row.cells))) for row in self._rows]
        self._names = _plain(self._header)
        self._image_column = self._find_image_column()

    @property
    def names_images(self) -> bool:
        return self._image_column is not None

    def names_some_in(self, place: str) -> bool:
        return any(key.startswith(place) for entry in self.entries for key in self._find(entry.name))

    @property
    def looks_like_labels(self) -> bool:
        return "label" in self.path.name.lower() or not set(self._names).isdisjoint(_LABEL_COLUMNS)

    @property
    def label_headings(self) -> list[str]:
        return [self._header[column] for column in self._label_columns]

    @property
    def split_heading(self) -> str:
        return "" if self._split_column is None else self._names[self._split_column]

    @cached_property
    def entries(self) -> list[Entry]:
        image = self._image_column
        if image is None:
            first = f" Its first row is {self._rows[0].cells[:4]}." if self._rows else " It has no rows."
            raise InputError(
                f"{self.path} names none of the {len(self._tree.keys):,} images in {self._tree.root}.{first} Give a "
                f"column of file names.{encoding_advice(self.path)}"
            )
        return [Entry(row.line, row.cells[image], self._label(row), self._split(row)) for row in self._rows]

    def _sheet(self) -> Sheet:
        images = _plain([self._keys.image_column]) if self._keys.image_column else _IMAGE_COLUMNS
        labels = _plain(self._keys.label_column.split(",")) if self._keys.label_column else _LABEL_COLUMNS

        def is_header(cells: list[str]) -> bool:
            names = set(_plain(cells))
            return not names.isdisjoint(images) and not names.isdisjoint(labels)

        sheet = read_sheet(self.path, is_header, MAX_BYTES)
        return sheet if sheet.header_index is not None else replace(sheet, header_index=self._header_of(sheet.rows))

    def _header_of(self, rows: Sequence[Row]) -> int | None:
        """Among the rows above the first image's: the last with a usual heading, or else with no value seen below."""
        early = rows[:HEADER_SEARCH_ROWS]
        known = {*_IMAGE_COLUMNS, *_LABEL_COLUMNS}
        above = []
        for index, row in enumerate(early):
            if row.is_comment or len(row.cells) < 2:
                continue
            if any(map(self._find, row.cells)):
                break
            above.append((not known.isdisjoint(_plain(row.cells)), index))
        if not above:
            return None
        has_known_name, index = max(above)
        below = {cell for row in rows[index + 1 : _SAMPLE_ROWS] for cell in row.cells if cell}
        return index if has_known_name or below.isdisjoint(rows[index].cells) else None

    def _find(self, name: str) -> Sequence[Key]:
        return self._tree.find(name, self.folder) if name else ()

    def _find_image_column(self) -> int | None:
        if self._keys.image_column:
            return self._chosen("image_column", self._keys.image_column)
        named = [self._names.index(name) for name in _IMAGE_COLUMNS if name in self._names]
        first = next((column for column in named if any(self._find(row.cells[column]) for row in self._rows)), None)
        if first is not None and self._names[first] not in _VAGUE_COLUMNS:
            return first
        sample = self._rows[:: len(self._rows) // _SAMPLE_ROWS + 1]
        found = {
            column: [tuple(self._find(row.cells[column])) for row in sample]
            for column, name in enumerate(self._names)
            # Labels and pandas' unnamed index are small numbers, as many file names are.
            if name not in _LABEL_COLUMNS
            and (name or not any(self._names) or len(self._names) == 2)
            and not (named and first is None and all(row.cells[column].isdecimal() for row in sample))
        }
        counts = {column: len(set(filter(None, images))) for column, images in found.items()}
        if first in found:  # a column of sizes may name more images than ids that repeat, but not in as many rows
            counts = {column: n for column, n in counts.items() if found[column].count(()) <= found[first].count(())}
        best = max(counts, key=lambda column: (counts[column], column == first), default=None)
        if best is None or not counts[best]:
            return first
        for rival in counts if best == first and len(self._names) > 2 else ():
            if counts[rival] == counts[best] > 2 and found[rival] != found[best]:
                raise InputError(
                    f"{self.path}: both {self._header[best]} and {self._header[rival]} name images, and not the same "
                    f"ones. Choose with task.image_column."
                )
        return best

    def _names_image(self, row: Row) -> bool:
        return self._image_column is not None and bool(self._find(row.cells[self._image_column]))

    @cached_property
    def _split_column(self) -> int | None:
        chosen = _plain((self._keys.label_column or "").split(","))
        return self._named([name for name in _SPLIT_COLUMNS if name not in chosen], but=self._image_column)

    @cached_property
    def _label_columns(self) -> list[int]:
        """One column of labels, or several that each say yes or no to a class."""
        if chosen := self._keys.label_column:
            is_one = _plain([chosen])[0] in self._names
            return [self._chosen("label_column", name) for name in ([chosen] if is_one else chosen.split(","))]
        if (named := self._named(_LABEL_COLUMNS, but=self._image_column)) is not None:
            return [named]
        has_header = any(self._names)
        sample = list(filter(self._names_image, self._rows[:: len(self._rows) // _SAMPLE_ROWS + 1])) or self._rows
        values = {
            column: cells
            for column, name in enumerate(self._names)
            if column not in (self._image_column, self._split_column)
            and name not in (*_IMAGE_COLUMNS, *_NOTE_COLUMNS, *[""] * has_header)
            and (cells := [row.cells[column] for row in sample if row.cells[column]])
        }
        if len(values) == 1 and not any(_FRACTION.fullmatch(cell) for cells in values.values() for cell in cells):
            return list(values)
        if not has_header:  # as beside class folders, where one column holds their names
            folders = {name for key in self._tree.keys for name in key.split("/")[:-1]}
            folders = {name for name in folders if not name.isdecimal() and not split_named(name)}
            if len(spelt := [column for column, cells in values.items() if folders.issuperset(cells)]) == 1:
                return spelt
        if not (values and has_header):
            raise NoLabels(f"{self.path} has no column of labels. Give it a header row such as: file_name,label")
        if len(values) > 1 and all(2 * sum(map(_is_tick, cells)) > len(cells) for cells in values.values()):
            return list(values)
        raise NoLabels(
            f"{self.path} has no column named label. Choose with task.label_column, from: "
            f"{', '.join(self._header[column] for column in list(values)[:20])}. Join 0/1 columns with commas."
        )

    @cached_property
    def _blank_is_no(self) -> bool:
        return not any(_NO.fullmatch(row.cells[column]) for row in self._rows for column in self._label_columns)

    def _label(self, row: Row) -> str | tuple[str, ...]:
        if len(self._label_columns) == 1:
            return row.cells[self._label_columns[0]]
        cells = {self._header[column]: row.cells[column] for column in self._label_columns}
        if not any(cells.values()):
            return ""
        for heading, cell in cells.items():
            if not (_is_tick(cell) if cell else self._blank_is_no) and self._names_image(row):
                raise InputError(f"{self.path}, line {row.line}: {heading} is '{cell}'. Give 0 or 1.")
        return tuple(heading for heading, cell in cells.items() if _YES.fullmatch(cell))

    def _split(self, row: Row) -> str:
        cell = "" if self._split_column is None else row.cells[self._split_column]
        if (pair := _SPLITS_IF_YES_OR_NO.get(self.split_heading)) and (not cell or _is_tick(cell)):
            return pair[not _YES.fullmatch(cell)]
        return cell

    def _named(self, options: Sequence[str], but: int | None = None) -> int | None:
        for name in options:
            if self._names.count(name) > 1:
                raise InputError(f"{self.path} has two columns named {name}. Keep one.")
            if name in self._names and self._names.index(name) != but:
                return self._names.index(name)
        return None

    def _chosen(self, key: str, name: str) -> int:
        if (column := self._named(_plain([name.strip()]))) is None:
            raise NoLabels(f"task.{key}: {self.path} has no column '{name}'. Choose from: {', '.join(self._header)}.")
        return column


def _is_tick(cell: str) -> bool:
    return bool(_YES.fullmatch(cell) or _NO.fullmatch(cell))


def _plain(cells: Sequence[str]) -> list[str]:
    return [name.replace("_", "") for name in column_names(cells)]
