"""The errors and warnings that any layer may give a user, and the exit code of each. It loads no torch."""

import difflib
import errno
import io
import logging
import os
import re
import select
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from importlib import metadata

# Set by the engine while it reads or infers on one input.
input_warnings: ContextVar[list[str] | None] = ContextVar("input_warnings", default=None)
# cuBLAS, cuDNN, cuFFT, cuSOLVER, cuSPARSE and their ROCm twins allocate beside torch, and each has its own status.
_NO_MEMORY = re.compile(
    r"out.of.(device.|host.)?memory|can't allocate memory|bad_alloc|alloc(ation)?_?failed", re.IGNORECASE
)


class UserError(Exception):
    """A mistake the user can fix: shown as one message, without a traceback. Name the file or key, and the fix."""

    exit_code = 2


class InputError(UserError, ValueError):
    """A reader's refusal of a file or folder."""


class RunFailed(Exception):
    """The run cannot go on (a full disk, too many non-finite updates). Raised on every rank."""

    exit_code = 1


class Interrupted(Exception):
    """A signal stopped the run after its last finished step was saved. Raised on every rank."""

    def __init__(self, signal_number: int, advice: str) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}. {advice}")
        self.exit_code = 128 + signal_number


def warn(text: str) -> None:
    """Say that a result may be wrong, and why: an input that the model was not made for, a file that is cut short.

    In inference the text goes on the line of the input at hand, and into the summary. Elsewhere it is logged, once.
    """
    if (warnings := input_warnings.get()) is None:
        _log_once(text)
    else:
        warnings.append(text)


@lru_cache(maxsize=1024)
def _log_once(text: str) -> None:
    logging.getLogger("stepkeel").warning(text)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__ or error.__context__


def is_out_of_memory(error: BaseException) -> bool:
    """Python's, NumPy's, the system's, torch's or a GPU library's, also behind a reader's own error."""
    return any(
        isinstance(cause, MemoryError)
        or (isinstance(cause, OSError) and cause.errno == errno.ENOMEM)
        or type(cause).__name__ == "OutOfMemoryError"
        or (isinstance(cause, RuntimeError) and _NO_MEMORY.search(str(cause)))
        for cause in causes(error)
    )


def describe(error: BaseException) -> str:
    """One line for an error: its message, led by its type unless the message was written for users."""
    return str(error) if hasattr(error, "exit_code") else f"{type(error).__name__}: {error}"


def did_you_mean(word: str, options: Iterable[str]) -> str:
    choices = sorted(options)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(choices) or '(none)'}."


def install_advice(error: ModuleNotFoundError) -> str | None:
    """The install command for a missing package that one of our extras provides."""
    try:
        requirements = metadata.requires("stepkeel") or []
    except metadata.PackageNotFoundError:
        return None
    package = (error.name or "").partition(".")[0].lower()
    for requirement in requirements:
        wanted = re.fullmatch(r"(([\w.-]+)[^;]*); extra == .(\w+).", requirement)
        if wanted and wanted[2].lower() == package:
            return (
                f"This needs the package '{package}', from Stepkeel's '{wanted[3]}' extra. "
                f"Install it with: pip install '{wanted[1].strip()}'"
            )
    return None


def run_command(command: Callable[[], int | None], quiet: Callable[[Exception], bool] | None = None) -> int:
    """Run a command-line entry point and return its exit code. Only bugs get a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            with suppress(OSError):  # it ends with a seek, which fails if a file has since been swapped for a pipe
                stream.reconfigure(errors="backslashreplace")  # for file names that the terminal's encoding lacks
    try:
        return command() or 0
    except KeyboardInterrupt:
        _say("Stopped by Ctrl-C.")
        return 128 + signal.SIGINT
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _drop_closed_pipes():
            return 128 + signal.SIGPIPE
        advice = install_advice(error) if isinstance(error, ModuleNotFoundError) else None
        if advice is None and not hasattr(error, "exit_code"):
            raise
        if not (quiet and quiet(error)):
            _say(f"{'' if isinstance(error, Interrupted) else 'error: '}{advice or error}")
        return int(getattr(error, "exit_code", UserError.exit_code))
    finally:
        _drop_closed_pipes()


def _say(text: str) -> None:
    with suppress(OSError):  # the exit code still tells
        print(text, file=sys.stderr)


def _drop_closed_pipes() -> bool:
    """Whether an output's reader has left, as `| head` does. Python would complain of the unwritten rest at exit."""
    if not hasattr(select, "poll"):  # Windows
        return False
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLOUT)
    closed = [descriptor for descriptor, events in outputs.poll(0) if events & (select.POLLERR | select.POLLHUP)]
    for descriptor in closed:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return bool(closed)
