"""Walking a tree, and writing a file or folder whole or not at all. For the engine and for recipes' readers alike."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepkeel_base.errors import UserError

_LONGEST_KEPT_NAME = 200  # bytes; file systems allow 255, and a staged name adds to it


def is_stray(name: str) -> bool:
    """What file managers and archivers leave behind: `.DS_Store`, `._a.jpg`, `.ipynb_checkpoints`, `__MACOSX`."""
    return name.startswith(".") or name == "__MACOSX"


def walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file in the tree but the strays, in sorted order.

    Links are followed, unless they lead to a folder that they are in. A dead link is yielded like a file, so that the
    caller can report it.
    """
    real = folder.resolve()
    if real in ancestors:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"{folder} cannot be listed: {error.strerror}. Check the path and its permissions.") from error
    for entry in entries:
        if is_stray(entry.name):
            continue
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112  (a looping link is no error)
            yield from walk(folder / entry.name, (*ancestors, real))
        else:
            yield folder / entry.name


@contextmanager
def staged(target: Path, *, first_wins: bool = False) -> Iterator[Path]:
    """A hidden path beside `target`, with the same ending, at which to write a file or make a folder.

    It becomes `target` when the block ends, and is removed if the block fails. With `first_wins`, for a cache, several
    processes may write the same content at once, and a target that is there already stays.
    """
    name = target.name
    if len(os.fsencode(name)) > _LONGEST_KEPT_NAME:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()[:16] + "".join(target.suffixes[-2:])[-16:]
    path = target.with_name(f".partial.{os.getpid()}.{name}" if first_wins else f".partial.{name}")
    outdated = target.with_name(f".partial.outdated.{name}")
    _remove(path)
    try:
        yield path
        if target.is_dir() and path.is_dir() and not first_wins:  # a rename cannot replace a folder that has files
            _remove(outdated)
            target.rename(outdated)
            path.rename(target)
            _remove(outdated)
        elif not (first_wins and target.exists()):
            try:
                path.replace(target)
            except OSError:
                if not (first_wins and target.exists()):
                    raise
    finally:
        _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
