"""Running a reader in a process of its own.

One wrong byte in a file makes the libraries behind LAZ and E57 panic, abort or overrun a buffer, and no `except`
survives that. The child imports only the reader's module, serves file after file, and ends with its caller.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_idle: defaultdict[int, list["_Child"]] = defaultdict(list)  # by process id, since a forked worker needs its own


def isolated(reader: Callable[..., Iterator[T]], *arguments: Any) -> Iterator[T]:
    """What the module-level generator `reader` yields. However it fails on its file, a ValueError says so.

    Paths must be absolute.
    """
    try:
        child = _idle[os.getpid()].pop()
    except IndexError:
        child = _Child()
    if child.process.poll() is not None:  # killed while it was idle
        child.end()
        child = _Child()
    try:
        item = child.ask(reader, *arguments)
        while not isinstance(item, BaseException):
            yield item
            item = child.ask()
        if not isinstance(item, StopIteration):
            raise item
    except GeneratorExit:
        child.ask(iter, ())  # so that it lets go of the file
    except BaseException:
        child.end()  # after a failure, its memory cannot be trusted
        raise
    _idle[os.getpid()].append(child)


class _Child:
    def __init__(self) -> None:
        places = os.pathsep.join([str(Path(__file__).parents[2]), *map(str, sys.path)])
        self.process: Any = subprocess.Popen(
            [sys.executable, "-S", "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": places, "RUST_BACKTRACE": "0"},
            start_new_session=True,  # Ctrl-C is the caller's to handle
        )

    def ask(self, *call: Any) -> Any:
        """The first item of this call; with none, the next item. At the end, the exception that ends them."""
        try:
            os.write(self.process.stdin.fileno(), pickle.dumps(call))
            return pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError, BrokenPipeError):
            return ValueError(f"its reader crashed, with exit code {self.end()}")

    def end(self) -> int:
        with self.process:
            self.process.kill()
        return self.process.returncode


@atexit.register
def _end_idle_children() -> None:
    for child in _idle.pop(os.getpid(), []):
        child.end()


def _serve() -> None:
    for name in ("SIGTERM", "SIGUSR1"):  # a scheduler sends these to every process, and the caller stops in good order
        signal.signal(getattr(signal, name, signal.SIGTERM), signal.SIG_IGN)
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # what a library prints must not get between the items
        while True:
            try:
                if call := pickle.load(sys.stdin.buffer):
                    items = call[0](*call[1:])
                pickle.dump(next(items), output, protocol=5)
            except EOFError:
                return
            except (StopIteration, OSError, ImportError) as error:
                pickle.dump(error, output)
            except BaseException as error:  # a Rust panic is no Exception, and a library's own types may not pickle
                pickle.dump(ValueError(str(error) or type(error).__name__), output)
            output.flush()


if __name__ == "__main__":
    _serve()
