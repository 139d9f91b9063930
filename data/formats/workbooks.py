"""The cells of Excel and LibreOffice workbooks as text, through calamine."""

import zipfile
from pathlib import Path
from typing import Any

from engines.errors import InputError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_workbook(path: Path, max_bytes: int) -> dict[str, list[tuple[int, list[str]]]]:
    """Each visible sheet that holds values: its rows' numbers and cells. A formula gives the result that was saved."""
    import python_calamine as calamine

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(part.file_size for part in archive.filelist if "media/" not in part.filename) > max_bytes:
                    raise InputError(f"{path} unpacks to over {max_bytes >> 20} MiB, the limit for a table. Split it.")
        with calamine.CalamineWorkbook.from_path(path) as book:
            shown = (calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible)
            names = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == shown]
            return {name: rows for name in names if (rows := _rows(book.get_sheet_by_name(name)))}
    except (calamine.CalamineError, zipfile.BadZipFile, OSError) as error:
        raise InputError(f"{path} is not a readable workbook ({error}). Save it as CSV.") from error


def _rows(sheet: Any) -> list[tuple[int, list[str]]]:
    if sheet.start is None:
        return []
    top, left = sheet.start
    rows = [[_text(value) for value in row] for row in sheet.to_python()]
    # A cell that is merged downwards, such as a patient's over their images, holds for each of its rows.
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():
        if first >= top and 0 <= column - left < sheet.width:
            for row in rows[first - top + 1 : last - top + 1]:
                row[column - left] = rows[first - top][column - left]
    return [(number, cells) for number, cells in enumerate(rows, top + 1) if any(cells)]


def _text(value: object) -> str:
    """Workbooks store whole numbers as floats."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
