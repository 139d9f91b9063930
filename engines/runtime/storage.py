"""Writing files so that a crash leaves them whole or absent."""

import dataclasses
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from engines.errors import RunFailed, UserError
from engines.files import Written, staged, staging_path

_LOCK_WAIT_SECONDS = 3  # for the processes of a killed run to notice and exit


@contextmanager
def writing(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFailed(
            f"Cannot write to {place}: {error.strerror or error}. Free some space or make it writable, then run the "
            "same command again; what was saved earlier is intact."
        ) from error


@contextmanager
def locked(folder: Path, activity: str) -> Iterator[None]:
    """The system releases the lock when its holder dies, so a dead run never blocks."""
    lock = FileLock(folder / ".lock")
    try:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=_LOCK_WAIT_SECONDS)
    except RunFailed as error:
        if isinstance(error.__cause__, Timeout):
            raise UserError(f"Another process is {activity} {folder}. Stop it first, or use another folder.") from None
        raise
    try:
        yield
    finally:
        lock.release()


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with staged(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8", errors="backslashreplace")
        sync(unfinished)


def publish_text(written: Written, name: str, text: str) -> None:
    """`write_text`, on a folder's list."""
    write_text(staging := staging_path(written.folder / name), text)
    written.publish(staging, name)


def jsonable(value: Any) -> Any:
    """Strict JSON values: arrays become lists, and non-finite numbers null."""
    if dataclasses.is_dataclass(value):
        return {field.name: jsonable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [jsonable(item) for item in value]
    if hasattr(value, "tolist"):
        return jsonable(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.as_posix() if isinstance(value, Path) else value


def json_line(value: Any) -> str:
    return json.dumps(jsonable(value), ensure_ascii=False) + "\n"


def append_json_line(path: Path, value: Any) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(json_line(value))


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Leaves out a line that a crash cut short."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records
