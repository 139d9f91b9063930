"""Merging eval funcs' totals, so that the result does not depend on which rank scored which batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor

from engines.errors import UserError
from engines.runtime.batches import map_leaves


@dataclass
class _Chunks:
    by_batch: list[tuple[int, list[Any]]]


def _on_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().cpu().double().numpy() if value.is_floating_point() else value.cpu().numpy()
    return value


def from_batch(totals: Any, batch_number: int, name: str = "") -> Any:
    if isinstance(totals, Mapping):
        return {key: from_batch(value, batch_number, key) for key, value in totals.items()}
    if isinstance(totals, list):
        return _Chunks([(batch_number, map_leaves(totals, _on_host))])
    array = np.asarray(_on_host(totals))
    if array.dtype.kind not in "biuf" or not name:
        raise UserError(f"An eval func must return a dict of numbers, arrays and lists; got {totals!r} for '{name}'.")
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)[()]


def merge(left: Any, right: Any, name: str = "") -> Any:
    """Reuses `left`."""
    if isinstance(left, dict):
        for key, value in right.items():
            left[key] = merge(left[key], value, key) if key in left else value
        return left
    if isinstance(left, _Chunks):
        left.by_batch += right.by_batch
        return left
    if left.shape != right.shape:
        raise UserError(f"The eval total '{name}' changes shape, {left.shape} to {right.shape}. Sum it over the batch.")
    return left + right


def finished(totals: Any) -> Any:
    if isinstance(totals, dict):
        return {key: finished(value) for key, value in totals.items()}
    if isinstance(totals, _Chunks):
        return [item for _, items in sorted(totals.by_batch, key=itemgetter(0)) for item in items]
    return totals
