"""Tables as spreadsheets, scripts and people save them: any usual separator, titles above the header, local numbers."""

import csv
import difflib
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from data.formats.text import read_json, read_text
from data.formats.workbooks import WORKBOOK_SUFFIXES, read_workbook
from engines.errors import InputError

MAX_BYTES = 64 * 2**20
HEADER_SEARCH_ROWS = 50

_SEPARATORS = "\t;|,"  # commas come last, since they may be decimal marks
_SAMPLE_CHARACTERS = 2**16
_END = "\0"  # no text holds it, so a cell that does has run past the end of the file
_DECIMAL_COMMA = re.compile(r"(?<![^\s;|])([-+]?\d+),(\d+)(?![^\s;|])")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.'’ ])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")  # 2,600,000.5 or 2.600.000,5
_DECIMAL_OR_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_HAS_FRACTION = re.compile(r"[+-]?[\d,.'’ ]*([.,])\d+")
_TOTAL = re.compile(r"(grand |sub)?totals?|sum|summe|gesamt|average|mean|count|合計", re.IGNORECASE)

Record = tuple[int, dict[str, str]]  # line number, cells by column name


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and always text: `007` stays `007`
    is_comment: bool = False  # `# ...`; its cells follow the mark, split on their own, as they may be a header


@dataclass(frozen=True)
class Sheet:
    path: Path
    rows: list[Row]  # all but the empty ones
    header_index: int | None  # in `rows`
    separator: str  # a space stands for any run of blanks

    def records(self, required: Sequence[str], optional: Sequence[str] = ()) -> list[Record]:
        """The rows below the header. Other columns are ignored, unless they look like a misspelling of one of these."""
        if self.header_index is None:
            raise InputError(
                f"{self.path} has no header row with the columns {' and '.join(required)}. Add one above the rows."
            )
        header, known = column_names(self.rows[self.header_index].cells), (*required, *optional)
        for name in header:
            if name in known and header.count(name) > 1:
                raise InputError(f"{self.path} has two columns named {name}. Keep one.")
            meant = difflib.get_close_matches(name, set(known) - set(header), n=1, cutoff=0.85)
            if name not in known and meant:
                raise InputError(f"{self.path} has a column named {name}. Did you mean {meant[0]}? Rename it.")
        by_name = ((row.line, dict(zip(header, row.cells, strict=False))) for row in self.body())
        return [(line, {name: cells.get(name, "") for name in known}) for line, cells in by_name]

    def body(self) -> Iterator[Row]:
        """The rows that hold values: no titles, header or comments. Under a header, each is exactly as wide as it."""
        if self.header_index is None:
            yield from (row for row in self.rows if not row.is_comment)
            return
        header = self.rows[self.header_index].cells
        for line, cells, is_comment in self.rows[self.header_index + 1 :]:
            if is_comment or cells == header:  # joined files repeat their header
                continue
            if any(cells[len(header) :]):
                raise InputError(
                    f"{self.path}, line {line} has more cells than the header. Quote values that hold a separator."
                )
            yield Row(line, (cells + [""] * len(header))[: len(header)])

    def number(self, cell: str) -> float:
        """A finite number with either decimal mark, its digits grouped or not. Otherwise a ValueError that says why.

        `1,234` and `1.234` are fractions, unless the sheet's other numbers use only the other mark.
        """
        text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").removesuffix("°")
        if unsure := _DECIMAL_OR_THOUSANDS.fullmatch(text):
            if unsure[1] not in self._decimal_marks and (self._decimal_marks or unsure[1] == self.separator):
                raise ValueError(f"'{cell}' may be a fraction or thousands; save the numbers without grouped digits")
        elif grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if "_" in text or not math.isfinite(value):
            raise ValueError(f"'{cell}' is not a number")
        return value

    @cached_property
    def _decimal_marks(self) -> set[str]:
        cells = (cell for row in self.rows if not row.is_comment for cell in row.cells)
        return {
            found[1]
            for cell in cells
            if (found := _HAS_FRACTION.fullmatch(cell))
            and cell.count(found[1]) == 1
            and not _DECIMAL_OR_THOUSANDS.fullmatch(cell)
        }


def read_sheet(
    path: Path, is_header: Callable[[list[str]], bool] | None = None, max_bytes: int = MAX_BYTES, quote: str = '"'
) -> Sheet:
    """From delimited text, JSON or a workbook. The header is the first early row whose cells `is_header` accepts."""

    def header_in(rows: Iterable[Row]) -> int | None:
        early = enumerate(islice(rows, HEADER_SEARCH_ROWS))
        return next((index for index, row in early if is_header and not row.is_comment and is_header(row.cells)), None)

    if path.is_file() and path.stat().st_size > max_bytes:
        raise InputError(f"{path} is over {max_bytes >> 20} MiB, the limit for a table. Split it.")
    if path.suffix.lower() in (".json", ".jsonl"):
        return Sheet(path, _json_rows(path), 0, ",")
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        sheets = {name: [Row(*row) for row in rows] for name, rows in read_workbook(path, max_bytes).items()}
        names = [name for name, rows in sheets.items() if header_in(rows) is not None] or list(sheets)
        if len(names) > 1:
            raise InputError(f"{path} has tables on the sheets {', '.join(names)}. Save each that counts on its own.")
        rows = sheets[names[0]] if names else []
        return Sheet(path, rows, header_in(rows), "\t")
    text = re.sub(r"(?i)\A\"?sep=.\"?", "", read_text(path))  # Excel's hint, which the rows make needless
    sample = text[:_SAMPLE_CHARACTERS]
    headed = (mark for mark in _SEPARATORS if header_in(_rows(sample, mark, path, quote)) is not None)
    separator = next(headed, None) or _detected_separator(re.sub(f"{quote}[^{quote}]*{quote}", "text", sample))
    *rows, last = _rows(f"{text}\n{_END}", separator, path, quote)
    if last.cells != [_END]:
        raise InputError(f"{path}, line {last.line}: a quote is not closed. Close or remove it.")
    return Sheet(path, rows, header_in(rows), separator)


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[Record]:
    """Each row's line number and its cells by column name. Titles above the header and other columns are ignored."""
    return read_sheet(path, lambda cells: set(required) <= set(column_names(cells))).records(required, optional)


def column_names(cells: Sequence[str]) -> list[str]:
    """`Moving Labels` and `moving-labels` give `moving_labels`."""
    return [re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", cell).lower().lstrip("#")) for cell in cells]


def is_total(cell: str) -> bool:
    """Whether a row that starts so may be a spreadsheet's sum. Ask only about names that match nothing else."""
    return bool(_TOTAL.fullmatch(cell.rstrip(": ")))


def listed_path(folder: Path, cell: str) -> Path:
    """The file that a cell names, with Windows separators and either way of composing accents."""
    spellings = [cell, *(unicodedata.normalize(form, cell.replace("\\", "/")) for form in ("NFC", "NFD"))]
    return next((folder / name for name in spellings if (folder / name).exists()), folder / spellings[1])


def _detected_separator(sample: str) -> str:
    """By CleverCSV (van den Burg, Nazábal and Sutton, 2019), which would take decimal commas for separators."""
    import clevercsv

    lines = [line.strip() for line in sample.splitlines() if not line.lstrip().startswith("#")][:200]
    rows = _DECIMAL_COMMA.sub(r"\1.\2", "\n".join(lines))
    dialect = clevercsv.Detector().detect(rows, _SEPARATORS)
    if dialect is None or " " not in rows:
        return (dialect and dialect.delimiter) or _first_separator("".join(lines))
    is_aligned = dialect.delimiter == "\t" and re.search(r"\.\d+ +[-+]?\d", rows)  # numbers, with tabs and spaces
    return " " if is_aligned or not dialect.delimiter else dialect.delimiter


def _first_separator(text: str) -> str:
    return next((mark for mark in _SEPARATORS if mark in text), " ")


def _rows(text: str, separator: str, path: Path, quote: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline=None).readlines()
    source = (" ".join(line.split()) for line in lines) if separator == " " else lines
    reader = csv.reader(source, delimiter=separator, quotechar=quote, skipinitialspace=True)
    first = 0  # a quoted cell may span lines
    try:
        for row in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in row]
            if cells and cells[0].startswith("#") and _is_comment(lines[first], cells, separator):
                words = lines[first].strip().lstrip('"# \t')
                cells = next((row.cells for row in _rows(words, _first_separator(words), path, quote)), [""])
                yield Row(first + 1, cells, is_comment=True)
            elif any(cells):
                yield Row(first + 1, cells)
            first = reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {first + 1}: {error}. Look for a quote that is not closed.") from error


def _is_comment(line: str, cells: list[str], separator: str) -> bool:
    """`#1.jpg,cat` is a row like any other, and `#,name` a header."""
    return separator == " " or not any(cells[1:]) or bool(re.match(r'\s*"?#+ ', line))


def _json_rows(path: Path) -> list[Row]:
    """From an object per line, a list of objects, or one object from file name to label. The header comes first."""
    records: dict[int, Any] = {}
    if path.suffix.lower() == ".json":
        value = read_json(path)
        listed = [{"file_name": k, "label": v} for k, v in value.items()] if isinstance(value, dict) else value
        records = dict(enumerate(listed if isinstance(listed, list) else [listed], 1))
    else:
        for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
            try:
                records[number] = json.loads(line) if line.strip() else {}
            except (json.JSONDecodeError, RecursionError) as error:
                raise InputError(f"{path}, line {number} is not valid JSON ({error}). Correct it.") from error
    objects = {number: item if isinstance(item, dict) else {"": item} for number, item in records.items() if item}
    header = list(dict.fromkeys(name for item in objects.values() for name in item))
    return [Row(0, header), *(Row(n, [_as_cell(item.get(name)) for name in header]) for n, item in objects.items())]


def _as_cell(value: Any) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
