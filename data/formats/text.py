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
    if not (readings := _readings(path)):
        raise InputError(f"{path} is a workbook. Save it as CSV.")
    encoding, text = next(iter(readings.items()))
    if "\0" in text:
        raise InputError(f"{path} is not text: it holds zero bytes. Check the file, and {_SAVE_AS_UTF8}.")
    if not encoding.startswith("utf"):
        warn(f"{path} was read as {encoding}, which gives '{_foreign(text)}'. If that is garbled, {_SAVE_AS_UTF8}.")
    return text.rstrip("\x1a")  # the end-of-file mark that `copy a+b` leaves


def require_certain_encoding(path: Path) -> None:
    """For text that nothing else can confirm, such as the names of classes."""
    if len(texts := {text: encoding for encoding, text in _readings(path).items()}) > 1:
        options = " or ".join(f"'{_foreign(text)}' ({encoding})" for text, encoding in list(texts.items())[:3])
        raise InputError(f"{path} has too few words to tell its encoding. They may be {options}: {_SAVE_AS_UTF8}.")


def encoding_advice(path: Path) -> str:
    """To end a message about a name in `path` that matches nothing. Empty unless the encoding was a guess."""
    encoding = next(iter(_readings(path)), "utf-8")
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
            return {}  # a workbook
        # Each word once, since rows of file names and repeated labels drown the evidence. UTF-16 has no such words.
        words = raw if b"\0" in raw else b"".join(word + b"\n" for word in dict.fromkeys(_FOREIGN_WORD.findall(raw)))
        found = chardet.detect_all(words, True, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False)
        fits = {"cp1252": 0.0} | {fit["encoding"] or "utf-8": fit["confidence"] for fit in found}
        best = found[0]["encoding"] or "utf-8"
        texts = {name: raw.decode(name) for name, fit in fits.items() if _MARGIN * fit + _NO_EVIDENCE >= fits[best]}
        # Any bytes fit a one-byte code page, so it is no rival to a better fit in which they also pair up.
        return {encoding: text for encoding, text in texts.items() if len(text) <= len(texts[best])}
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except (LookupError, UnicodeDecodeError):
        raise InputError(f"{path} is not text in a known encoding. Check the file, and {_SAVE_AS_UTF8}.") from None


def _foreign(text: str) -> str:
    return " ".join(dict.fromkeys(word for word in re.split(r"[\0-?]+", text) if not word.isascii()))[:60]
