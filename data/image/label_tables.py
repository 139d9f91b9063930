"""One labels table: which of its columns name the images, the labels and the splits."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from data.image.image_tree import ImageTree, Key
from data.input_errors import InputError
from data.split_names import SplitChoice
from data.tables import HEADER_SEARCH_ROWS, Row, Sheet, column_names, read_sheet
from data.text_files import encoding_advice, read_json, read_text

MAX_BYTES = 256 * 2**20
_SAMPLE_ROWS = 1000
# Without underscores, and best first: tables often have both a file name and a running id.
_IMAGE_COLUMNS = (
    "filename", "filenames", "filepath", "filepaths", "imagepath", "imgpath", "path", "file", "imagefile", "imagename",
    "imgname", "image", "images", "img", "photo", "imageid", "imgid", "imageindex", "id", "idcode", "name",
)  # fmt: skip
_LABEL_COLUMNS = (
    "label", "labels", "labelname", "classname", "class", "classes", "category", "categories", "tags", "tag",
    "findinglabels", "species", "breed", "diagnosis", "dx", "target", "classid", "labelid", "categoryid",
)  # fmt: skip
_SPLIT_COLUMNS = ("split", "subset", "partition", "set", "dataset", "usage", "phase")
_YES, _NO = ("1", "1.0", "true", "yes"), ("0", "0.0", "false", "no")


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
        sheet = _json_sheet(path) if path.suffix.lower() in (".json", ".jsonl") else self._sheet()
        self._rows = list(sheet.body())
        width = max((len(row.cells) for row in self._rows), default=0)
        self._header = [""] * width if sheet.header_index is None else sheet.rows[sheet.header_index].cells
        self._rows = [row._replace(cells=row.cells + [""] * (len(self._header) - len(row.cells))) for row in self._rows]
        self._names = _plain(self._header)
        self._image_column = self._find_image_column()
        self.label_heading = self.split_heading = ""  # set by `entries`

    @property
    def names_images(self) -> bool:
        return self._image_column is not None

    @property
    def looks_like_labels(self) -> bool:
        return "label" in self.path.name.lower() or not set(self._names).isdisjoint(_LABEL_COLUMNS)

    def entries(self) -> list[Entry]:
        image = self._image_column
        if image is None:
            first = f" Its first row is {self._rows[0].cells[:4]}." if self._rows else " It has no rows."
            raise InputError(
                f"{self.path} names none of the {len(self._tree.keys):,} images in {self._tree.root}.{first} Give a "
                f"column of file names.{encoding_advice(self.path)}"
            )
        split = self._named(_SPLIT_COLUMNS, but=[image])
        columns = self._label_columns(image, split)
        self.label_heading, self.split_heading = self._names[columns[0]], "" if split is None else self._names[split]
        return [
            Entry(line, cells[image], self._label(line, cells, columns), "" if split is None else cells[split])
            for line, cells, _ in self._rows
        ]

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
        for column in named:
            if any(self._find(row.cells[column]) for row in self._rows):
                return column
        sample = self._rows[:: len(self._rows) // _SAMPLE_ROWS + 1]
        counts = {
            column: sum(bool(self._find(cell)) for cell in {row.cells[column] for row in sample})
            for column, name in enumerate(self._names)
            # Labels and pandas' unnamed index are small numbers, as many file names are.
            if not named and name not in _LABEL_COLUMNS and (name or not any(self._names) or len(self._names) == 2)
        }
        return max(counts, key=lambda column: counts[column]) if any(counts.values()) else None

    def _label_columns(self, image: int, split: int | None) -> list[int]:
        """One column of labels, or several that each say yes or no to a class."""
        if chosen := self._keys.label_column:
            is_one = _plain([chosen])[0] in self._names
            return [self._chosen("label_column", name) for name in ([chosen] if is_one else chosen.split(","))]
        if (column := self._named(_LABEL_COLUMNS, but=[image])) is not None:
            return [column]
        has_header = any(self._names)
        rest = [
            column
            for column, name in enumerate(self._names)
            if column not in (image, split)
            and (name or not has_header)
            and any(row.cells[column] for row in self._rows)
        ]
        rest = [column for column in rest if self._names[column] not in _IMAGE_COLUMNS]
        sample = self._rows[:_SAMPLE_ROWS:2]
        are_ticks = has_header and all(row.cells[column].lower() in _YES + _NO for row in sample for column in rest)
        if len(rest) == 1 or (rest and are_ticks):
            return rest
        if rest and has_header:
            options = ", ".join(self._header[column] for column in rest[:20])
            raise NoLabels(f"{self.path} has no column named label. Choose with task.label_column, from: {options}.")
        raise NoLabels(f"{self.path} has no column of labels. Give it a header row such as: file_name,label")

    def _label(self, line: int, cells: list[str], columns: list[int]) -> str | tuple[str, ...]:
        if len(columns) == 1:
            return cells[columns[0]]
        if not any(cells[column] for column in columns):
            return ""
        for column in columns:
            if cells[column].lower() not in _YES + _NO:
                raise InputError(f"{self.path}, line {line}: {self._header[column]} is '{cells[column]}'. Give 0 or 1.")
        return tuple(self._header[column] for column in columns if cells[column].lower() in _YES)

    def _named(self, options: Sequence[str], but: Sequence[int]) -> int | None:
        for name in options:
            if self._names.count(name) > 1:
                raise InputError(f"{self.path} has two columns named {name}. Keep one.")
            if name in self._names and self._names.index(name) not in but:
                return self._names.index(name)
        return None

    def _chosen(self, key: str, name: str) -> int:
        if (column := self._named(_plain([name.strip()]), but=[])) is None:
            raise NoLabels(f"task.{key}: {self.path} has no column '{name}'. Choose from: {', '.join(self._header)}.")
        return column


def _plain(cells: Sequence[str]) -> list[str]:
    return [name.replace("_", "") for name in column_names(cells)]


def _json_sheet(path: Path) -> Sheet:
    """From an object per line, a list of objects, or one object of file name -> label."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a table. Split it.")
    if path.suffix.lower() == ".json":
        value = read_json(path)
        listed = [{"file_name": k, "label": v} for k, v in value.items()] if isinstance(value, dict) else value
        records = list(enumerate(listed if isinstance(listed, list) else [listed], 1))
    else:
        lines = enumerate(read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
        records = [(number, _json_line(path, number, line)) for number, line in lines if line.strip()]
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(f'{path}, entry {number} is not an object like {{"file_name": "a.jpg", "label": "cat"}}.')
    header = list(dict.fromkeys(name for _, record in records for name in record))
    rows = [Row(number, [_as_cell(record.get(name)) for name in header]) for number, record in records]
    return Sheet(path, [Row(0, header), *rows], 0, ",")


def _json_line(path: Path, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}, line {number} is not valid JSON ({error}). Give one object per line.") from error


def _as_cell(value: Any) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
