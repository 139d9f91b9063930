"""Text and JSON files as editors and spreadsheets save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from data.input_errors import InputError


def read_text(path: Path) -> str:
    """UTF-16 with a byte-order mark, or UTF-8 with or without one; failing those, Windows-1252."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook. Save it as CSV.")
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return text.rstrip("\x1a")  # the end-of-file mark that `copy a+b` leaves


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it.") from error
