"""Going through all cases, several at a time."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from data.formats.decathlon import Case

T = TypeVar("T")
log = logging.getLogger("stepkeel.volume")

_SECONDS_BETWEEN_REPORTS = 20


def map_cases(func: Callable[[Case], T], cases: Sequence[Case], workers: int, doing: str) -> list[T]:
    """Threads suffice: the time goes to zlib, NumPy and torch, which let go of the interpreter's lock."""
    results, reported = [], time.monotonic()
    pool = ThreadPoolExecutor(min(workers, os.cpu_count() or 1))
    try:
        for result in pool.map(func, cases):
            results.append(result)
            if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                log.info(f"{doing}: {len(results)} of {len(cases)} cases.")
                reported = time.monotonic()
    finally:
        pool.shutdown(cancel_futures=True)
    return results
