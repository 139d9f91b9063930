"""Writing a file or folder whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engines.files.digests import digest

_LONGEST_KEPT_NAME = 200  # bytes; file systems allow 255, and a staged name adds to it


def staging_path(target: Path, tag: str = "") -> Path:
    """A hidden path beside `target`, with the same ending. All ranks agree on it, so they can fill a folder there."""
    name = target.name
    if len(os.fsencode(name)) > _LONGEST_KEPT_NAME:
        name = digest(name)[:16] + "".join(target.suffixes[-2:])[-16:]
    return target.with_name(f".partial{tag}.{name}")


@contextmanager
def staged(target: Path, *, first_wins: bool = False) -> Iterator[Path]:
    """The `staging_path` at which to write a file or make a folder.

    It becomes `target` when the block ends, and is removed if the block fails. With `first_wins`, for a cache, several
    processes may write the same content at once, and a target that is there already stays.
    """
    path = staging_path(target, f".{os.getpid()}" if first_wins else "")
    remove(path)
    try:
        yield path
        if not (first_wins and target.exists()):
            try:
                if target.is_dir() and path.is_dir() and not first_wins:  # a rename cannot replace a full folder
                    remove(target)
                path.replace(target)
            except OSError:
                if not (first_wins and target.exists()):
                    raise
    finally:
        remove(path)


def remove(path: Path) -> None:
    """A file, a link or a folder. A folder is renamed first, so that a crash leaves no half of it under its name."""
    if path.is_dir() and not path.is_symlink():
        doomed = staging_path(path, ".removed")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))
    else:
        path.unlink(missing_ok=True)


def unused_path(path: Path) -> Path:
    candidate, number = path, 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}.{number}")
    return candidate
