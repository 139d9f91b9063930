"""Labels kept as JSON, read as the table that they stand for."""

import json
from pathlib import Path
from typing import Any

from data.formats.tables import Row, Sheet
from data.formats.text import read_json, read_text
from engines.errors import InputError


def read_json_sheet(path: Path, max_bytes: int) -> Sheet:
    """From an object per line, a list of objects, or one object of file name -> label."""
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is over {max_bytes >> 20} MiB, the limit for a table. Split it.")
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
