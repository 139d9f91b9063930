"""Finding a dataset's files, and telling whether they changed."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from data.input_errors import InputError


def is_stray(name: str) -> bool:
    """What file managers and archivers leave behind: `.DS_Store`, `._a.jpg`, `.ipynb_checkpoints`, `__MACOSX`."""
    return name.startswith(".") or name == "__MACOSX"


def require_folder(path: str | Path | None, key: str, holding: str) -> Path:
    """The folder that config `key` names; `holding` says what belongs in it."""
    if not path:
        raise InputError(f"{key} is not set. Pass {key}=FOLDER, a folder holding {holding}.")
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise InputError(f"{key}: {folder.absolute()} is not a folder. Point it at a folder holding {holding}.")
    return folder


def find_files(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """Sorted files in the tree that end in one of the lower-case `suffixes`, in any case. Links are followed once."""
    found: list[Path] = []
    seen: set[Path] = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        folders[:] = [] if real in seen else sorted(name for name in folders if not is_stray(name))
        if real not in seen:
            found += [Path(parent, n) for n in names if not is_stray(n) and n.lower().endswith(tuple(suffixes))]
        seen.add(real)
    return sorted(found)


def fingerprint_files(root: Path, paths: Iterable[Path]) -> str:
    """A digest of the files' order, names below `root` and sizes. Moving or copying the folder leaves it unchanged."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size if path.exists() else -1
        digest.update(os.fsencode(f"{os.path.relpath(path, root)}\0{size}\0"))
    return digest.hexdigest()[:16]
