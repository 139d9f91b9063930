"""Progress on the console: a bar on a terminal, plain lines anywhere else."""

import sys
import time

from tqdm import tqdm

from engines.runtime.run_log import log

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, label: str, unit: str, total: int | None, done: int = 0, shown: bool = True) -> None:
        """Without a `total` there is a count and a rate, but no time left."""
        self._label, self._unit, self._total, self._shown = label, unit, total, shown
        self._done = self._done_at_start = done
        self._started = self._last_line = time.monotonic()
        self._note = ""
        on_terminal = shown and sys.stderr.isatty()
        self._bar = (
            tqdm(desc=label, unit=unit, total=total, initial=done, leave=False, dynamic_ncols=True)
            if on_terminal
            else None
        )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif self._shown and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._print_line()

    def note(self, text: str) -> None:
        is_first, self._note = not self._note, text
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
        elif self._shown and self._done > self._done_at_start and (is_first or self._done == self._total):
            self._print_line()

    def _print_line(self) -> None:
        self._last_line = time.monotonic()
        rate = (self._done - self._done_at_start) / max(self._last_line - self._started, 1e-9)
        count, left = str(self._done), ""
        if self._total is not None and self._done <= self._total:  # a video's header may understate its length
            count += f"/{self._total}"
            left = f"{tqdm.format_interval((self._total - self._done) / rate) if rate else '?'} left"
        parts = [f"{self._label} {count}", self._note, f"{rate:.3g} {self._unit}/s", left]
        log.info(", ".join(filter(None, parts)))
