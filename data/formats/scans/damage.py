"""One message for a file that a format's library cannot parse."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engines.errors import InputError, is_out_of_memory


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """The libraries raise a dozen kinds of error, and pydicom only when a value is first used."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "exit_code") or is_out_of_memory(error):
            raise
        raise InputError(f"{path} is cut short or damaged ({cause_of(error)}). Copy or export it again.") from error


def cause_of(error: Exception) -> str:
    """On one line. ITK's messages begin with the place in its source."""
    return re.sub(r"^.*\(0x\w+\): ", "", " ".join(str(error).split()))
