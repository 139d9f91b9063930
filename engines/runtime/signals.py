"""Stop signals, and dying with one's parent."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def signals_held_back() -> Iterator[None]:
    """Processes started inside inherit the block, so a signal cannot kill them before they get to ignore it."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def exit_with_parent() -> None:
    """A killed launcher leaves its ranks running, and a killed rank its workers; orphans would hold the run's lock."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def leave_signals_to_parent() -> None:
    """Signals reach the whole process group. A worker that died of one would break its rank's last save."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
