"""Stop signals, and dying with one's parent."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from types import FrameType

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
_ECHO_SECONDS = 3  # a launcher forwards the Ctrl-C that the terminal has already delivered


class StopRequest:
    """While entered, a stop signal is only noted in `signal_number`, for the loop. A later Ctrl-C aborts at once."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._noted_at = 0.0

    def __enter__(self) -> "StopRequest":
        may_handle = threading.current_thread() is threading.main_thread()
        self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS if may_handle}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.signal_number:
            self.signal_number, self._noted_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._noted_at > _ECHO_SECONDS:
            raise KeyboardInterrupt


def worker_start_method() -> str:
    """Python's, but not a fork server: it would inherit `signals_held_back`, and pass that on to every process that the
    user's program starts later. Spawning asks the same of a dataset, that it can be pickled."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return "spawn" if method == "forkserver" else method


@contextmanager
def signals_held_back() -> Iterator[None]:
    """Processes started inside inherit the block, so a signal cannot kill them before they get to ignore it."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    if worker_start_method() == "spawn":
        resource_tracker.ensure_running()  # which lifts the block, in some versions of Python, if it starts inside
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def exit_with_parent() -> None:
    """A killed launcher leaves its ranks running, and a killed rank its workers; orphans would hold the run's lock."""
    parent = os.getppid()
    # The parent's id says nothing on Windows, under a fork server, or if the parent died while this process started.
    starter = multiprocessing.parent_process()

    def watch() -> None:
        while os.getppid() == parent and (starter is None or starter.is_alive()):
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def leave_signals_to_parent() -> None:
    """Signals reach the whole process group. A worker that died of one would break its rank's last save."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
