"""Text and JSON files as editors and spreadsheets save them."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import chardet

from engines.errors import InputError

log = logging.getLogger("stepkeel.data")

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Excel's plain "CSV" in the West and in Japan. Each further candidate makes short Western files read wrongly.
_CODE_PAGES = ("cp1252", "cp932")
_ENCODINGS = _UNICODE + _CODE_PAGES
_SAVE_AS_UTF8 = 'save it as UTF-8 (in Excel, "CSV UTF-8")'


def read_text(path: Path) -> str:
    """Unicode is read exactly. A Windows code page can only be guessed, so a warning shows how it was read."""
    text, encoding = _decoded(path)
    if encoding in _CODE_PAGES and (word := re.search(r"\w{0,20}[^\x00-\x7f]+\w{0,20}", text)):
        log.warning(
            f"{path} is not UTF-8, and was read as {encoding}, which gives '{word[0][:40]}'. "
            f"If that is garbled, {_SAVE_AS_UTF8}."
        )
    return text.rstrip("\x1a")  # the end-of-file mark that `copy a+b` leaves


def encoding_advice(path: Path) -> str:
    """To end a message about a name in `path` that matches nothing. Empty unless the encoding was a guess."""
    encoding = _decoded(path)[1]
    if encoding not in _CODE_PAGES:
        return ""
    return f" The cause may be the encoding: {path.name} was read as {encoding}, so {_SAVE_AS_UTF8}."


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it.") from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be read. Check that it is the right file.") from None


def _decoded(path: Path) -> tuple[str, str]:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook. Save it as CSV.")
    not_text = InputError(f"{path} is not text in a known encoding. Check the file, and {_SAVE_AS_UTF8}.")
    found = chardet.detect(
        raw, max_bytes=len(raw) + 1, compat_names=False, include_encodings=_ENCODINGS, no_match_encoding="cp932"
    )
    encoding = found["encoding"] or "utf-8"  # None for a text that begins like a bitmap: `BM1,...`
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    return text, encoding
