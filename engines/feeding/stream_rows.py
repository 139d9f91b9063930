"""An iterable dataset's rows, pass after pass, and finding one's place in them again.

A dataset's own `state_dict` is the quick way back. Where it has none, or where that leaves out a shuffle buffer or
random draws, the rows are read again with the same seeds, and a running checksum shows whether they were the same rows.
"""

import copy
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from engines.errors import UserError
from engines.runtime.batches import map_leaves
from engines.runtime.private_apis import has_shuffle_buffer
from engines.runtime.run_log import log

_CHECKED_EVERY = 16  # after a pass's first 16 rows, only each 16th enters the checksum
_END = object()


class Rows:
    _rows: Iterator[Any] | None

    def __init__(self, name: str, dataset: Any, seed_row: Callable[[int], None]) -> None:
        self._name, self._original, self._seed_row = name, dataset, seed_row
        self._has_state = hasattr(dataset, "load_state_dict") and not has_shuffle_buffer(dataset)
        self._rewind(0)

    def read(self, position: int) -> Any:
        self._seed_row(position)
        row = _END if self._rows is None else next(self._rows, _END)
        if row is _END:
            self._pass += self._rows is not None
            self._pass_start, self._read_in_pass, self._checksum = position, 0, 0
            self._seed_row(position)  # whatever the end of the last pass drew
            self._rows = self._open()
            if (row := next(self._rows, _END)) is _END:
                raise UserError("it gave no samples on a second pass." if self._pass else "it is empty.")
        if self._has_state and self._read_in_pass < _CHECKED_EVERY:  # a shuffle, or a batched map, draws for later rows
            after_reading = _next_draws()
            self._seed_row(position)
            self._has_state = after_reading == _next_draws()
        if self._read_in_pass < _CHECKED_EVERY or self._read_in_pass % _CHECKED_EVERY == 0:
            map_leaves(row, self._add_to_checksum)
        self._read_in_pass += 1
        return row

    def state(self) -> dict[str, Any]:
        place = {"pass": self._pass, "start": self._pass_start, "read": self._read_in_pass, "checksum": self._checksum}
        return place | ({"dataset": self._dataset.state_dict()} if self._has_state else {})

    def resume(self, state: Mapping[str, Any], position: int) -> None:
        """Return to `state`, at which the next row has `position`. Its count and checksum may be unknown."""
        stop = position if state["read"] is None else state["start"] + state["read"]
        if self._has_state and "dataset" in state:
            self._rewind(state["pass"])
            self._pass_start, self._read_in_pass = state["start"], stop - state["start"]
            self._checksum, self._rows = state["checksum"] or 0, self._open(state["dataset"])
            return
        # The current pass is enough, unless the dataset carries something over from earlier ones.
        for first_pass, start in dict.fromkeys([(state["pass"] if state["start"] else 0, state["start"]), (0, 0)]):
            log.info(f"Reading {stop - start:,} samples of stream '{self._name}' again, to resume at the same one.")
            self._rewind(first_pass)
            for earlier in range(start, stop):
                self.read(earlier)
            if state["checksum"] in (None, self._checksum):
                return
        raise UserError(
            "it gave other samples when it was read again, so the run cannot resume exactly. Draw its randomness from "
            "the global generators, or give it state_dict() and load_state_dict(). --accept_changes goes on as it is."
        )

    def _rewind(self, first_pass: int) -> None:
        self._pass, self._pass_start, self._read_in_pass, self._checksum = first_pass, 0, 0, 0
        self._rows = None
        try:
            self._dataset = copy.deepcopy(self._original)
        except TypeError:  # it holds an open file or a connection
            self._dataset = self._original

    def _open(self, state: Any = None) -> Iterator[Any]:
        if hasattr(self._original, "load_state_dict"):  # it keeps returning to a loaded state, so take a fresh copy
            self._dataset = copy.deepcopy(self._original)
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self._pass)
        if state is not None:
            self._dataset.load_state_dict(state)
        return iter(self._dataset)

    def _add_to_checksum(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            content = leaf.detach().cpu().flatten().clone().view(torch.uint8).numpy().tobytes()
        elif isinstance(leaf, Image.Image) or (isinstance(leaf, np.ndarray) and leaf.dtype != object):
            content = leaf.tobytes()
        else:
            content = repr(leaf).encode() if isinstance(leaf, str | bytes | int | float | np.generic) else b""
        self._checksum = zlib.crc32(content, self._checksum)
        return leaf


def _next_draws() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()
