"""Lists of pairs, captions and landmarks, as spreadsheets save them."""

import csv
import difflib
import io
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from data.input_errors import InputError
from data.text_files import read_text

MAX_BYTES = 64 * 2**20
HEADER_SEARCH_ROWS = 50

Row = tuple[int, list[str]]  # line number, cells


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells by column name. Titles above the header and other columns are ignored."""
    text = _read_text(path)
    for delimiter in ",;\t|":
        rows = _rows(text, delimiter, path)
        for _, (_, cells) in zip(range(HEADER_SEARCH_ROWS), rows, strict=False):
            header = _column_names(cells)
            if set(required) <= set(header):
                _check_header(header, [*required, *optional], path)
                return _records(rows, header, required, optional, path)
    raise InputError(f"{path} has no header row with the columns {' and '.join(required)}. Add one above the rows.")


def read_points(path: Path, dims: int) -> NDArray[np.float64]:
    """(N, dims) numbers: the columns x, y and z where a header names them, and otherwise the whole rows."""
    text = _read_text(path)
    try:
        rows = [(line, list(cells.values())) for line, cells in read_table(path, "xyz"[:dims])]
    except _RowError:
        raise
    except InputError:
        body = "\n".join("" if line.lstrip().startswith("#") else line.strip(" ") for line in text.splitlines())
        delimiter = next((delimiter for delimiter in ";\t," if delimiter in body), " ")
        rows = [(line, cells if any(cells[dims:]) else cells[:dims]) for line, cells in _rows(body, delimiter, path)]
    points = []
    for line, cells in rows:
        try:
            point = [float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")) for cell in cells]
        except ValueError:
            point = []
        if len(point) != dims or not all(map(math.isfinite, point)):
            raise InputError(
                f"{path}, line {line}: {cells} is not {dims} numbers. Give one point per row, or head the columns "
                f"{', '.join('xyz'[:dims])}."
            )
        points.append(point)
    if not points:
        raise InputError(f"{path} holds no points. Give one per row.")
    return np.array(points)


def listed_path(folder: Path, cell: str) -> Path:
    """The file that a cell names, with Windows separators and either way of composing accents."""
    spellings = [cell, *(unicodedata.normalize(form, cell.replace("\\", "/")) for form in ("NFC", "NFD"))]
    return next((folder / name for name in spellings if (folder / name).exists()), folder / spellings[1])


class _RowError(InputError):
    """The header was found, and something at or below it is wrong."""


def _read_text(path: Path) -> str:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a list. Split it.")
    return read_text(path)


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in row]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Look for a quote that is not closed.") from error


def _column_names(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[\s_-]+", "_", cell.lower()) for cell in cells]


def _check_header(header: Sequence[str], known: Sequence[str], path: Path) -> None:
    for name in header:
        if name in known and header.count(name) > 1:
            raise _RowError(f"{path} has two columns named {name}. Keep one.")
        meant = difflib.get_close_matches(name, set(known) - set(header), n=1, cutoff=0.85)
        if name not in known and meant:
            raise _RowError(f"{path} has a column named {name}. Did you mean {meant[0]}? Rename it.")


def _records(
    rows: Iterator[Row], header: list[str], required: Sequence[str], optional: Sequence[str], path: Path
) -> list[tuple[int, dict[str, str]]]:
    records = []
    for line, cells in rows:
        is_comment = cells[0].startswith("#") and not any(cells[1:])
        if is_comment or _column_names(cells) == header:  # joined files repeat their header
            continue
        if any(cells[len(header) :]):
            raise _RowError(f"{path}, line {line} has more cells than the header. Quote values that hold a separator.")
        by_name = dict(zip(header, cells, strict=False))
        records.append((line, {name: by_name.get(name, "") for name in (*required, *optional)}))
    return records
