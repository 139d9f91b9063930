"""Text files as editors and spreadsheets save them."""

import codecs
from pathlib import Path

from data.input_errors import InputError


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark; failing those, Windows-1252."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")
