"""One labels table: its columns of images, labels, splits and groups, by their headings or the user's keys."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from data.formats.images import IMAGE_SUFFIXES
from data.formats.tables import HEADER_SEARCH_ROWS, Row, column_names, read_sheet
from data.formats.text import encoding_advice
from data.image.image_tree import ImageTree, Key
from data.split_names import SplitChoice
from engines.errors import InputError

MAX_BYTES = 256 * 2**20
NO_GROUPS = "none"  # as task.group_column
MISSING = re.compile(r"|nan|NaN|NA|[Nn]/[Aa]|null|NULL|\?|#(N/A|[A-Z/0]+[!?])")  # of pandas, R, SQL and Excel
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
# Best first: the individual, what is taken from one, then places, which are too few to be held out by choice.
_GROUPS = (
    "patient", "subject", "participant", "person", "individual", "animal", "donor", "case", "study", "exam", "lesion",
    "specimen", "slide", "series", "video", "sequence", "scene", "session", "group", "site", "hospital", "center",
    "centre", "location",
)  # fmt: skip
_ID_FORMS = ("{}id", "id{}", "{}no", "{}nr", "{}num", "{}number", "{}code", "{}uid", "{}instanceuid")
_DESCRIPTIONS = ("person", "animal", "scene", "center", "centre", "location")  # of a picture, unless an id follows
GROUP_COLUMNS = [
    form.format(word) for word in _GROUPS for form in _ID_FORMS + (() if word in _DESCRIPTIONS else ("{}name", "{}"))
]
_NEVER_LABELS = {*_GROUPS[:3], *(form.format(word) for word in _GROUPS for form in _ID_FORMS)}
_NOTE_COLUMNS = ("note", "notes", "remark", "remarks", "comment", "comments", "unnamed:0")
_YES, _NO = re.compile(r"1([.,]0*)?(e\+?0+)?|true|yes|x", re.I), re.compile(r"0([.,]0*)?(e\+?0+)?|false|no", re.I)
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")


@dataclass(frozen=True)
class LayoutKeys:
    """The keys under `task` that settle what a folder leaves open."""

    labels: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    label_separator: str | None = None
    multi_label: bool | None = None
    splits: SplitChoice = field(default_factory=SplitChoice)


class Entry(NamedTuple):
    line: int
    name: str
    images: Sequence[Key]  # those that `name` could mean
    split: str
    cells: list[str]


class NoLabels(InputError):
    """The table can be read, and does not plainly label the images. It may list test images, or classes."""


class LabelTable:
    def __init__(self, path: Path, tree: ImageTree, keys: LayoutKeys) -> None:
        self.path, self._tree, self._keys = path, tree, keys
        self._folder = "/".join(path.parent.parts[len(tree.root.parts) :]) if tree.root in path.parents else ""
        images = set(_plain([keys.image_column]) if keys.image_column else _IMAGE_COLUMNS)
        labels = set(_plain(keys.label_column.split(",")) if keys.label_column else _LABEL_COLUMNS)
        sheet = read_sheet(path, lambda cells: all(names & {*_plain(cells)} for names in (images, labels)), MAX_BYTES)
        if sheet.header_index is None:
            sheet = replace(sheet, header_index=self._header_above_images(sheet.rows, images | labels))
        rows = list(sheet.body())
        width = max((len(row.cells) for row in rows), default=0)
        self._rows = [row._replace(cells=row.cells + [""] * (width - len(row.cells))) for row in rows]
        self._sample = self._rows[:: len(rows) // _SAMPLE_ROWS + 1]
        self._header = [""] * width if sheet.header_index is None else sheet.rows[sheet.header_index].cells
        self._names = _plain(self._header)
        self._split_column = self._named([name for name in _SPLIT_COLUMNS if name not in labels])
        self.split_heading = "" if self._split_column is None else self._names[self._split_column]
        self.looks_like_labels = "label" in path.name.lower() or not labels.isdisjoint(self._names)

    @property
    def label_headings(self) -> list[str]:
        return [self._header[column] for column in self._label_columns]

    @cached_property
    def entries(self) -> list[Entry]:
        names = ((row, row.cells[self._image_column]) for row in self._rows)
        return [Entry(row.line, name, self._find(name), self._split(row), row.cells) for row, name in names]

    @cached_property
    def labels(self) -> dict[int, str | tuple[str, ...]]:
        """By line, for the rows that name an image: a cell as written, or the names of the columns that are ticked."""
        labels = {entry.line: self._label(entry) for entry in self.entries if entry.images}
        if not labels:
            raise self._names_no_image()
        if not any(labels.values()):
            raise NoLabels(f"{self.path} gives no image a label. Fill the column in, or set task.label_column.")
        return labels

    def group_columns(self, gives_labels: bool) -> dict[str, tuple[str, int]]:
        """The heading and position of each column that could tell groups apart, by its name in `GROUP_COLUMNS`."""
        taken = [self._image_column, *(self._label_columns if gives_labels else ())]
        if self._keys.group_column:
            column = self._named(_plain([self._keys.group_column]))
            return {} if column is None else {self._names[column]: (self._header[column], column)}
        return {
            name: (self._header[column], column)
            for column, name in enumerate(self._names)
            if name in GROUP_COLUMNS
            and column not in taken
            and any(not MISSING.fullmatch(row.cells[column]) for row in self._rows)
        }

    def may_label(self, images: Collection[Key], classes: set[str]) -> bool:
        """Whether this could be meant to label `images`, whose folders give `classes`, even if it cannot be used."""
        columns = {column: [row.cells[column] for row in self._sample] for column in self._other_columns()}
        named = ({key for cell in cells for key in self._find(cell)} for cells in columns.values())
        listed = max(named, key=len, default=set())
        spelt = any(cell.lower().endswith(IMAGE_SUFFIXES) for cells in columns.values() for cell in cells)
        whole = ([row.cells[column] for row in self._rows] for column in columns)
        is_class_list = any(len(set(cells)) == len(cells) and classes <= set(cells) for cells in whole)
        if len(columns) < 2 or (is_class_list and not spelt) or (listed and not any(key in images for key in listed)):
            return False
        # Sizes and checksums differ from row to row, and a source is the same in all.
        values = (cells for column, cells in columns.items() if not self._is_group(column))
        repeats = any(1 < len(set(cells)) <= max(2, len(cells) / 2) for cells in values)
        return self.looks_like_labels or bool(repeats and (listed or spelt))

    def _is_group(self, column: int) -> bool:
        """Beyond doubt: a column headed `lesion` may as well hold classes."""
        chosen = self._keys.group_column
        is_chosen = chosen and chosen != NO_GROUPS and [self._names[column]] == _plain([chosen])
        return bool(is_chosen) or self._names[column] in _NEVER_LABELS

    def _find(self, name: str) -> Sequence[Key]:
        return self._tree.find(name, self._folder) if name else ()

    def _header_above_images(self, rows: Sequence[Row], usual: set[str]) -> int | None:
        """Among the rows above the first image's: the last with a usual heading, or else with no value seen below."""
        early = rows[:HEADER_SEARCH_ROWS]
        first = next((index for index, row in enumerate(early) if any(map(self._find, row.cells))), len(early))
        below = {cell for row in rows[first:_SAMPLE_ROWS] for cell in row.cells if cell}
        above = {index: row.cells for index, row in enumerate(rows[:first]) if row.cells[1:] and not row.is_comment}
        headed = [index for index, cells in above.items() if usual & {*_plain(cells)}]
        return max(headed or [i for i in above if first < len(early) and below.isdisjoint(above[i])], default=None)

    def _other_columns(self) -> list[int]:
        """Those with values, other than of splits, notes or pandas' unnamed index."""
        skipped = (*_SPLIT_COLUMNS, *_NOTE_COLUMNS, *[""] * (any(self._names) and len(self._names) > 2))
        filled = (column for column in range(len(self._names)) if any(row.cells[column] for row in self._rows))
        return [column for column in filled if self._names[column] not in skipped]

    @cached_property
    def _image_column(self) -> int:
        """The first that names an image, of those with a usual heading if there are any."""
        if self._keys.image_column:
            return self._chosen("image_column", self._keys.image_column)
        others = [column for column in self._other_columns() if self._names[column] not in _LABEL_COLUMNS]
        usual = [self._names.index(name) for name in _IMAGE_COLUMNS if name in self._names]
        best = next((c for c in usual or others if any(self._find(row.cells[c]) for row in self._rows)), None)
        are_numbers = best is not None and any(row.cells[best].isdecimal() for row in self._sample)
        if best is not None and (not are_numbers or self._names[best] in _IMAGE_COLUMNS[: -len(_VAGUE_COLUMNS)]):
            return best
        # Running numbers fit numbered files by chance, so no other column may name as many.
        found = {column: [tuple(self._find(row.cells[column])) for row in self._sample] for column in others}
        own = [] if best is None else found[best]
        for rival, images in found.items():
            if images != own and len(set(images) - {()}) >= max(len(set(own) - {()}), 3 if own else 1):
                fix = f"task.image_column={self._header[rival]}" if self._header[rival] else "a header: file_name,label"
                raise NoLabels(f"{self.path}: column {rival + 1} may be the one of file names. Say which, with {fix}.")
        if best is None:
            raise self._names_no_image()
        return best

    def _names_no_image(self) -> NoLabels:
        first = f"Its first row is {self._rows[0].cells[:4]}" if self._rows else "It has no rows"
        return NoLabels(
            f"{self.path} names none of the {len(self._tree.keys):,} images in {self._tree.root}. {first}. Give a "
            f"column of file names.{encoding_advice(self.path)}"
        )

    @cached_property
    def _label_columns(self) -> list[int]:
        """One column of labels, or several that each say yes or no to a class."""
        if chosen := self._keys.label_column:
            is_one = _plain([chosen])[0] in self._names
            return [self._chosen("label_column", name) for name in ([chosen] if is_one else chosen.split(","))]
        if (named := self._named(_LABEL_COLUMNS)) is not None:
            return [named]
        others = [c for c in self._other_columns() if c != self._image_column and self._names[c] not in _IMAGE_COLUMNS]
        rows = [row for row in self._sample if self._find(row.cells[self._image_column])]
        is_alone, others = len(others) == 1, [column for column in others if not self._is_group(column)]
        values = [{row.cells[column] for row in rows} - {""} for column in others]
        if is_alone and others and not any(map(_FRACTION.fullmatch, values[0])):
            return others
        if not (others and any(self._names)):
            # Tiny ImageNet has no header, and the class folder's name follows the file's.
            if others and values[0] <= {name for key in self._tree.keys for name in key.split("/")[:-1]}:
                return others[:1]
            raise NoLabels(f"{self.path} has no column of labels. Give it a header row such as: file_name,label")
        if len(others) > 1 and all(map(_is_tick, set().union(*values))):
            return others
        raise NoLabels(
            f"{self.path} has no column named label. Choose with task.label_column, from: "
            f"{', '.join(self._header[column] for column in others[:20])}. Join 0/1 columns with commas."
        )

    @cached_property
    def _blank_is_no(self) -> bool:
        return not any(_NO.fullmatch(row.cells[column]) for row in self._rows for column in self._label_columns)

    def _label(self, row: Entry) -> str | tuple[str, ...]:
        cells = {self._header[column]: row.cells[column] for column in self._label_columns}
        if len(self._label_columns) == 1 or not any(cells.values()):
            return row.cells[self._label_columns[0]]
        for heading, cell in cells.items():
            if not (_is_tick(cell) if cell else self._blank_is_no):
                raise InputError(f"{self.path}, line {row.line}: {heading} is '{cell}'. Give 0 or 1.")
        return tuple(heading for heading, cell in cells.items() if _YES.fullmatch(cell))

    def _split(self, row: Row) -> str:
        cell = "" if self._split_column is None else row.cells[self._split_column]
        if (pair := _SPLITS_IF_YES_OR_NO.get(self.split_heading)) and (not cell or _is_tick(cell)):
            return pair[not _YES.fullmatch(cell)]
        return cell

    def _named(self, options: Sequence[str]) -> int | None:
        name = next((name for name in options if name in self._names), None)
        if name and self._names.count(name) > 1:
            raise InputError(f"{self.path} has two columns named {name}. Keep one.")
        return self._names.index(name) if name else None

    def _chosen(self, key: str, name: str) -> int:
        if (column := self._named(_plain([name.strip()]))) is None:
            raise NoLabels(f"task.{key}: {self.path} has no column '{name}'. Choose from: {', '.join(self._header)}.")
        return column


def _is_tick(cell: str) -> bool:
    return bool(_YES.fullmatch(cell) or _NO.fullmatch(cell))


def _plain(cells: Sequence[str]) -> list[str]:
    return [name.replace("_", "") for name in column_names(cells)]
