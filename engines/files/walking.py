"""Finding the files in a tree."""

import os
from collections.abc import Iterator
from pathlib import Path

from engines.errors import UserError
from engines.files.written import JOURNALS, LISTS, Written


def is_stray(name: str) -> bool:
    """What file managers and archivers leave behind: `.DS_Store`, `._a.jpg`, `.ipynb_checkpoints`, `__MACOSX`."""
    return name.startswith(".") or name == "__MACOSX"


def walk(folder: Path) -> Iterator[Path]:
    """Every file in the tree, in sorted order, except strays and the results that Stepkeel wrote into a subfolder.

    Links are followed, unless they lead to a folder that they are in. A dead link is yielded like a file, so that the
    caller can report it.
    """
    return _walk(folder, (), frozenset())


def _walk(folder: Path, ancestors: tuple[Path, ...], results: frozenset[str]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:
        return
    try:
        entries = {entry.name: entry for entry in os.scandir(folder)}
    except OSError as error:
        raise UserError(f"{folder} cannot be listed: {error.strerror}. Check the path and its permissions.") from error
    if ancestors and LISTS in entries:
        results |= {str(folder / name) for name in Written(folder).results}
    elif ancestors and JOURNALS in entries:  # an inference job's, with no list to tell its files from others
        return
    for name, entry in sorted(entries.items()):
        if is_stray(name) or (results and str(folder / name) in results):
            continue
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112  (a looping link is no error)
            yield from _walk(folder / name, (*ancestors, real), results)
        else:
            yield folder / name
