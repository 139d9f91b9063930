"""Walking a tree, digesting files, and writing them whole or not at all. It loads no torch."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engines.errors import UserError

_LONGEST_KEPT_NAME = 200  # bytes; file systems allow 255, and a staged name adds to it
_CHUNK = 1 << 16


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


def digest(*parts: str | bytes | memoryview) -> str:
    """The SHA-256 of the parts, joined."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
    return state.hexdigest()


def file_digest(path: str | Path) -> str:
    """SHA-256. Python's file objects cost more than hashing a small image does, and would block on a named pipe."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0))
    try:
        state = hashlib.sha256()
        while chunk := os.read(descriptor, _CHUNK):
            state.update(chunk)
        return state.hexdigest()
    finally:
        os.close(descriptor)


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
