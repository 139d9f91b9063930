"""Text and JSON files as editors and spreadsheets save them."""

import json
import re
from pathlib import Path
from typing import Any

import chardet

from engines.errors import InputError, warn

_FOREIGN_WORD = re.compile(rb"(?<![@-\xff])[@-\x7f]*+[\x80-\xff][@-\xff]*")
_MARGIN = 1.5  # the ratio of chardet's scores from which the better one is trusted
_NO_EVIDENCE = 0.003  # a score such as a lone `°` gets
_SAVE_AS_UTF8 = 'save it as UTF-8 (in Excel, "CSV UTF-8")'


def read_text(path: Path) -> str:
    """Unicode is read exactly. A code page can only be guessed, so a warning shows how it was read."""
    encoding, text = next(iter(_readings(path).items()))
    if "\0" in text:
        raise InputError(f"{path} is not text: it holds zero bytes. Check the file, and {_SAVE_AS_UTF8}.")
    if not encoding.startswith("utf"):
        warn(f"{path} was read as {encoding}, which gives '{_foreign(text)}'. If that is garbled, {_SAVE_AS_UTF8}.")
    return text.rstrip("\x1a")  # the end-of-file mark that `copy a+b` leaves


def encoding_advice(path: Path) -> str:
    """To end a message about a name in `path` that matches nothing. Empty unless the encoding was a guess."""
    encoding = next(iter(_readings(path)))
    return "" if encoding.startswith("utf") else f" The cause may be its encoding, read as {encoding}: {_SAVE_AS_UTF8}."


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it.") from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be read. Check that it is the right file.") from None


def _readings(path: Path) -> dict[str, str]:
    """Encoding -> text, for all that fit about as well as the best. Windows-1252, the commonest, wins a near tie."""
    try:
        raw = path.read_bytes()
        if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{path} is a workbook. Save it as CSV.")
        # Each word once, since rows of file names and repeated labels drown the evidence. UTF-16 has no such words.
        words = raw if b"\0" in raw else b"".join(word + b"\n" for word in dict.fromkeys(_FOREIGN_WORD.findall(raw)))
        found = chardet.detect_all(words, True, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False)
        fits = {"cp1252": 0.0} | {fit["encoding"] or "binary": fit["confidence"] for fit in found}
        close = [name for name, fit in fits.items() if _MARGIN * fit + _NO_EVIDENCE >= found[0]["confidence"]]
        return {encoding: raw.decode(encoding) for encoding in close}
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except (LookupError, UnicodeDecodeError):
        raise InputError(f"{path} is not text in a known encoding. Check the file, and {_SAVE_AS_UTF8}.") from None


def _foreign(text: str) -> str:
    return " ".join(dict.fromkeys(word for word in re.split(r"[\0-?]+", text) if not word.isascii()))[:60]
