"""Text that describes images: captions, or vectors that were embedded elsewhere."""

import unicodedata
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from data.formats.scans import VOLUME_SUFFIXES, volume_stem
from data.formats.tables import read_table
from engines.errors import InputError

Vectors = dict[str, NDArray[np.float32]]
ValueT = TypeVar("ValueT")


def read_captions(path: Path) -> dict[str, str]:
    """Image name -> caption, from a table with the columns `image` and `caption`. Empty captions are left out."""
    captions: dict[str, str] = {}
    for line, cells in read_table(path, ("image", "caption")):
        caption = " ".join(cells["caption"].split())
        if caption and captions.setdefault(cells["image"], caption) != caption:
            raise InputError(f"{path}, line {line} gives {cells['image']} a second caption. Keep one.")
    return captions


def read_vectors(path: Path) -> Vectors:
    """Image name -> vector, from an `.npz` with one array per image."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            vectors = {name: archive[name].astype(np.float32).squeeze() for name in archive.files}
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read as text vectors ({error}). Write it with np.savez(path, case_1=vector, ...)."
        ) from error
    width = max((vector.size for vector in vectors.values()), default=0)
    for name, vector in vectors.items():
        if vector.shape != (width,) or not np.isfinite(vector).all():
            raise InputError(f"{path}: {name} has the shape {vector.shape} or holds NaN. Give {width} finite numbers.")
    return vectors


def by_case(entries: Mapping[str, ValueT], case_names: Iterable[str], path: Path) -> dict[str, ValueT]:
    """Re-key by case. An entry may give the case's name, or its image's file name or path."""
    known = {unicodedata.normalize("NFC", name): name for name in case_names}
    matched: dict[str, ValueT] = {}
    for entry, value in entries.items():
        file = Path(unicodedata.normalize("NFC", entry).replace("\\", "/"))
        parts = (*file.parts[:-1], volume_stem(file) if entry.lower().endswith(VOLUME_SUFFIXES) else file.name)
        endings = ["/".join(parts[start:]) for start in range(len(parts))]
        names = [name for ending in endings for name in (ending, ending.removesuffix("_0000")) if name in known]
        if not names:
            raise InputError(f"{path} names {entry!r}, which is not a case of the dataset. Correct or remove it.")
        if known[names[0]] in matched:
            raise InputError(f"{path} describes {names[0]} twice. Keep one entry.")
        matched[known[names[0]]] = value
    if not matched:
        raise InputError(f"{path} describes no image. Add entries, or unset task.text.file.")
    return matched
