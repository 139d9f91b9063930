"""What a cell of labels means: one class, several, or none given."""

import ast
import re
import unicodedata
from collections.abc import Collection, Iterable

from engines.errors import InputError

VERBATIM = "none"  # as task.label_separator
_MISSING = re.compile(r"|nan|NaN|NA|[Nn]/[Aa]|null|NULL|\?|#(N/A|[A-Z/0]+[!?])")  # of pandas, R, SQL and Excel
_NUMBERS = re.compile(r"\d+( \d+)+")
_THOUSANDS = re.compile(r"\d{1,3}( \d{3})+")
_SPELT = {"comma": ",", "space": " "}  # awkward to type on a command line


def read_cells(
    cells: Collection[str], heading: str, separator: str | None, origin: object
) -> dict[str, tuple[str, ...] | None]:
    """Each distinct cell's labels. None says that the image was not labelled, and () that no class applies."""
    texts = {cell: " ".join(unicodedata.normalize("NFC", cell).split()) for cell in cells}
    if separator == VERBATIM:
        return {cell: (text,) if text else None for cell, text in texts.items()}
    lists = {text: listed for text in texts.values() if (listed := _as_list(text)) is not None}
    plain = {text for text in texts.values() if text not in lists and not _MISSING.fullmatch(text)}
    mark = _SPELT.get(separator, separator) if separator else _separator(plain, heading, origin)
    for text in plain:
        lists[text] = [part.strip() for part in text.split(mark)] if mark else [text]
    return {cell: tuple(filter(None, lists[text])) if text in lists else None for cell, text in texts.items()}


def refuse_look_alikes(classes: Iterable[str], origin: object) -> None:
    """`dog`, `Dog` and `dog.` are typing slips far more often than three classes. Single letters are classes."""
    seen: dict[str, str] = {}
    for name in sorted(classes):
        visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
        folded = re.sub(r"(?<=\d)\.0+$", "", visible).rstrip(".")
        if (twin := seen.setdefault(folded.casefold() if len(folded) > 1 else folded, name)) != name:
            raise InputError(
                f"{origin} has the labels {twin!r} and {name!r}. Spell them alike, or pass "
                f"task.label_separator={VERBATIM} to take every label exactly as it is written."
            )


def _as_list(text: str) -> list[str] | None:
    """`["cat", "dog"]`, as JSON and pandas write a list."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return [part.strip() for part in text[1:-1].split(",")]
    return [str(item).strip() for item in value] if isinstance(value, list) else None


def _separator(texts: set[str], heading: str, origin: object) -> str | None:
    """Commas and spaces also stand inside single names, such as `tench, Tinca tinca` and `big cat`."""
    for mark in "|;":
        if any(mark in text for text in texts):
            return mark
    for key, mark in _SPELT.items():
        joined = {text: [part.strip() for part in text.split(mark)] for text in sorted(texts) if mark in text}
        are_numbers, are_thousands = (all(map(form.fullmatch, joined)) for form in (_NUMBERS, _THOUSANDS))
        if joined and (heading == "tags" or (are_numbers and not are_thousands)):
            return mark
        whole = [text for text, parts in joined.items() if texts.issuperset(parts)]
        if whole and mark == ",":
            return mark
        parts = [part for listed in joined.values() for part in listed]
        recurring = mark == "," and (len(set(parts)) < len(parts) or not texts.isdisjoint(parts))
        if whole or recurring or (joined and are_thousands):
            raise InputError(
                f"{origin} has the label '{(whole or list(joined))[0]}', which could be one class or several. Pass "
                f"task.label_separator={VERBATIM} if it is one, or task.label_separator={key} if it is several."
            )
    return None
