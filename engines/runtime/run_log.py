"""The engine's messages: on the console, and in the run's text log."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

log = logging.getLogger("stepkeel")
_secrets: set[str] = set()


def keep_secret(texts: Iterable[str]) -> None:
    """Keep these out of every log, where an exception or a task's description of its data might carry them."""
    _secrets.update(texts)


def without_secrets(text: str, pattern: str = ".+") -> str:
    """Those that match the pattern."""
    for secret in sorted(filter(re.compile(pattern, re.DOTALL).fullmatch, _secrets), key=len, reverse=True):
        text = text.replace(secret, "<from the environment>")
    return text


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0":
            lead = "warning: " if record.levelno >= logging.WARNING else ""
            with suppress(OSError):  # a closed terminal is no reason to stop training
                tqdm.write(lead + record.getMessage(), file=sys.stderr)


class _TextLog(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return without_secrets(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the first write that matters."""


log.addHandler(_Console())
log.setLevel(logging.INFO)
log.propagate = False


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    handler = _TextLog(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()
