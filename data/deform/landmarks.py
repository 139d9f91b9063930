"""Landmark files: plain tables, ImageJ's, and 3D Slicer's `.fcsv`, `.mrk.json` and exported tables."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from data.formats.tables import MAX_BYTES, Sheet, column_names, is_total, read_sheet
from data.formats.text import read_json
from engines.errors import InputError

Frame = Literal["ras", "lps"]
SLICER_SUFFIXES = (".mrk.json", ".fcsv")

_FCSV_FRAMES: dict[str, Frame] = {"0": "ras", "ras": "ras", "1": "lps", "lps": "lps"}
_FCSV_LABEL, _FCSV_STATUS = 11, 14  # columns; since Slicer 5, the status of a point that is placed is 2
_MILLIMETRES_PER_UNIT = {"mm": 1.0, "um": 1e-3}
# An identifier, by which Slicer knows the format; nothing is fetched.
_SCHEMA = (
    "https://raw.githubusercontent.com/Slicer/Slicer/main/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.0.json#"
)


@dataclass(frozen=True, eq=False)
class Landmarks:
    points: NDArray[np.float64]  # (N, D), or (N, 3) millimetres in `frame`
    frame: Frame | None = None  # where the file states one
    names: tuple[str, ...] = ()
    is_numbered: bool = False  # the names are ImageJ's row numbers


def read_landmarks(path: Path, dims: int) -> Landmarks:
    if path.suffix.lower() == ".json":
        found = _read_markups(path)
    else:
        axes = (set("xyz"[:dims]), set("lps"), set("ras"))
        sheet = read_sheet(path, lambda cells: any(names <= set(column_names(cells)) for names in axes))
        comments = " ".join(" ".join(row.cells) for row in sheet.rows if row.is_comment)
        if sheet.header_index is None and (path.suffix.lower() == ".fcsv" or "Markups fiducial" in comments):
            found = _read_fiducials(sheet, comments)
        else:
            found = _read_rows(sheet, dims)
    if not len(found.points):
        raise InputError(f"{path} holds no points. Give one per row, or place some in Slicer.")
    return found


def write_markups(path: Path, lps: NDArray[np.float64], names: Sequence[str]) -> None:
    """(N, 3) LPS millimetres as a `.mrk.json` point list."""
    points = [
        {"label": name, "position": point.tolist(), "positionStatus": "defined"}
        for name, point in zip(names, lps, strict=True)
    ]
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "coordinateUnits": "mm", "controlPoints": points}
    path.write_text(json.dumps({"@schema": _SCHEMA, "markups": [markup]}, indent=2), encoding="utf-8")


def _read_rows(sheet: Sheet, dims: int) -> Landmarks:
    """The columns that a header names, and otherwise the whole rows."""
    advice = f"Give one point per row, or head the columns {', '.join('xyz'[:dims])}."
    if sheet.header_index is None:
        rows = [(row.line, row.cells if any(row.cells[dims:]) else row.cells[:dims]) for row in sheet.body()]
        return Landmarks(_numbers(sheet, rows, dims, advice))
    if totals := [row for row in sheet.body() if is_total(row.cells[0])]:
        raise InputError(f"{sheet.path}, line {totals[0].line} looks like a spreadsheet's total. Delete or rename it.")
    header = set(column_names(sheet.rows[sheet.header_index].cells))
    frame: Frame | None = None if set("xyz"[:dims]) <= header else "lps" if set("lps") <= header else "ras"
    axes = frame or "xyz"[:dims]
    records = sheet.records(axes, ("label", "defined") if frame else ())
    for _, cells in records:
        if cells.get("defined") == "0":
            raise _not_placed(sheet.path, cells["label"])
    points = _numbers(sheet, [(line, [cells[axis] for axis in axes]) for line, cells in records], len(axes), advice)
    numbers = tuple(row.cells[0] for row in sheet.body())
    if not frame and not sheet.rows[sheet.header_index].cells[0] and numbers[:1] == ("1",):
        return Landmarks(points, None, numbers, is_numbered=True)
    return Landmarks(points, frame, tuple(cells["label"] for _, cells in records) if frame else ())


def _read_fiducials(sheet: Sheet, comments: str) -> Landmarks:
    stated = re.search(r"CoordinateSystem\s*=\s*(\w+)", comments, re.IGNORECASE)
    code = stated[1] if stated else "RAS"  # Slicer's default
    if code.lower() not in _FCSV_FRAMES:
        raise InputError(f"{sheet.path} has the coordinate system {code}. Save it from Slicer in LPS or RAS.")
    rows = list(sheet.body())
    for row in rows:
        if row.cells[_FCSV_STATUS : _FCSV_STATUS + 1] not in ([], [""], ["2"]):
            raise _not_placed(sheet.path, row.cells[_FCSV_LABEL])
    points = _numbers(sheet, [(row.line, row.cells[1:4]) for row in rows], 3, "Save it from Slicer again.")
    names = tuple(row.cells[_FCSV_LABEL if len(row.cells) > _FCSV_LABEL else 0] for row in rows)
    return Landmarks(points, _FCSV_FRAMES[code.lower()], names)


def _numbers(sheet: Sheet, rows: Sequence[tuple[int, list[str]]], count: int, advice: str) -> NDArray[np.float64]:
    points = []
    for line, cells in rows:
        if len(cells) != count:
            raise InputError(f"{sheet.path}, line {line}: {cells} is not {count} numbers. {advice}")
        try:
            points.append([sheet.number(cell) for cell in cells])
        except ValueError as error:
            raise InputError(f"{sheet.path}, line {line}: {error}. {advice}") from None
    return np.array(points)


def _not_placed(path: Path, name: str) -> InputError:
    return InputError(f"{path}: the point '{name}' is not placed. Place or delete it in Slicer.")


def _read_markups(path: Path) -> Landmarks:
    """The control points of all the file's markups, in LPS."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for landmarks. Split it.")
    content, points, names = read_json(path), list[Any](), list[str]()
    try:
        for markup in content["markups"]:
            units = markup.get("coordinateUnits", "mm")  # a name, or a coded entry that starts with one
            scale = _MILLIMETRES_PER_UNIT[units if isinstance(units, str) else units[0]]
            signs = {"LPS": [1, 1, 1], "RAS": [-1, -1, 1]}[markup.get("coordinateSystem", "LPS")]
            for point in markup.get("controlPoints", []):
                names.append(str(point.get("label", "")))
                if point.get("positionStatus", "defined") != "defined":
                    raise _not_placed(path, names[-1])
                points.append(np.asarray_chkfinite(point["position"], float).reshape(3) * scale * signs)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a Slicer markups file ({error!r}). Save it from Slicer again.") from error
    return Landmarks(np.array(points), "lps", tuple(names))
