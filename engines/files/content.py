"""The content of a data set's files, read once."""

import os
import platform
import sqlite3
import stat
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from engines.files.digests import digest, file_digest
from engines.files.walking import walk

_SMALL = 1 << 16  # bytes; hashing this takes about as long as looking it up
_SETTLING_SECONDS = 2  # the coarsest clock of a file system
_small_digests: dict[str, str] = {}


def content_digests(paths: Iterable[str | Path]) -> list[str]:
    """`file_digest` of each; a folder counts with all that it holds. One that cannot be read gives "unreadable".

    Those of large files are kept in the user's cache folder, under the file's inode, size and times of change.
    """
    names = [os.fspath(path) for path in paths]
    found, large = dict.fromkeys(names, "unreadable"), {}
    for name in found:
        with suppress(OSError):
            status = os.stat(name)  # noqa: PTH116  (a Path costs more than a small file's digest)
            key = f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
            if stat.S_ISDIR(status.st_mode):
                inside = list(walk(Path(name)))
                pairs = zip(inside, content_digests(inside), strict=True)
                found[name] = digest(*(f"{path.relative_to(name).as_posix()}\0{each}\0" for path, each in pairs))
            elif time.time() - status.st_ctime < _SETTLING_SECONDS:  # a further change could leave its times the same
                found[name] = file_digest(name)
            elif status.st_size > _SMALL:
                large[name] = key
            else:
                found[name] = _small_digests.get(key) or _small_digests.setdefault(key, file_digest(name))
    if large:
        with closing(_digest_cache()) as cache, ThreadPoolExecutor(4) as pool:
            rows = {
                name: cache.execute("SELECT digest FROM files WHERE key = ?", [key]).fetchone()
                for name, key in large.items()
            }
            found |= {name: row[0] for name, row in rows.items() if row}
            jobs = {name: pool.submit(file_digest, name) for name, row in rows.items() if not row}
            fresh = {name: job.result() for name, job in jobs.items() if not job.exception()}
            found |= fresh
            with suppress(sqlite3.Error), cache:
                cache.executemany("REPLACE INTO files VALUES (?, ?)", [(large[name], fresh[name]) for name in fresh])
    return [found[name] for name in names]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "stepkeel").expanduser()


def _digest_cache() -> sqlite3.Connection:
    """One for each machine, since inodes are. Without a writable cache folder, one that is forgotten."""
    table = "CREATE TABLE IF NOT EXISTS files (key TEXT PRIMARY KEY, digest TEXT)"
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return sqlite3.connect(cache_folder() / f"digests.{platform.node()}.sqlite", 60).execute(table).connection
    except (OSError, sqlite3.Error):
        return sqlite3.connect(":memory:").execute(table).connection
