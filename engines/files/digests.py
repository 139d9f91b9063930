"""The one digest: SHA-256."""

import hashlib
import os
from pathlib import Path

_CHUNK = 1 << 16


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
