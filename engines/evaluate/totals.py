"""Merging eval funcs' totals, so that the result does not depend on which rank scored which batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engines.errors import UserError
from engines.eval_func import PerSample
from engines.runtime.batches import map_leaves

PER_SAMPLE_ADVICE = "Sum it over the batch, or return PerSample(tensor) to get all samples' rows in summarise."


@dataclass
class _Chunks:
    by_batch: list[tuple[int, Sequence[int], Any]]  # its number, its samples' indices, and its list or rows


def _on_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().cpu().double().numpy() if value.is_floating_point() else value.cpu().numpy()
    return value


def from_batch(totals: Any, number: int, indices: Sequence[int], name: str = "") -> Any:
    if isinstance(totals, Mapping):
        return {key: from_batch(value, number, indices, key) for key, value in totals.items()}
    if isinstance(totals, list):
        return _Chunks([(number, indices, map_leaves(totals, _on_host))])
    if isinstance(totals, PerSample):
        rows = torch.as_tensor(totals.rows).detach().to("cpu", copy=True)
        if rows.shape[:1] != (len(indices),):
            raise UserError(f"The PerSample '{name}' has the shape {tuple(rows.shape)} for {len(indices)} samples.")
        return _Chunks([(number, indices, rows.float() if rows.dtype in (torch.half, torch.bfloat16) else rows)])
    array = np.asarray(_on_host(totals))
    if array.dtype.kind not in "biuf" or not name:
        raise UserError(f"An eval func must return a dict of numbers, arrays and lists; got {totals!r} for '{name}'.")
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)[()]


def shapes(totals: Any, name: str = "") -> Iterator[tuple[str, tuple[int, ...]]]:
    """Of the arrays that are added up."""
    if isinstance(totals, dict):
        for key, value in totals.items():
            yield from shapes(value, f"{name}/{key}".removeprefix("/"))
    elif isinstance(totals, np.ndarray):
        yield name, totals.shape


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
        raise UserError(f"The eval total '{name}' changes shape, {left.shape} to {right.shape}. {PER_SAMPLE_ADVICE}")
    return left + right


def finished(totals: Any, name: str = "") -> Any:
    if isinstance(totals, dict):
        return {key: finished(value, key) for key, value in totals.items()}
    if not isinstance(totals, _Chunks):
        return totals
    _, indices, parts = zip(*sorted(totals.by_batch, key=itemgetter(0)), strict=True)
    order = np.concatenate(indices).argsort(kind="stable")  # a batch sampler has an order of its own
    if isinstance(parts[0], Tensor):
        if len({part.shape[1:] for part in parts}) > 1:
            raise UserError(f"The rows of the PerSample '{name}' differ in shape. Return them as a list instead.")
        return torch.cat(parts)[order]
    items = [item for part in parts for item in part]
    return [items[place] for place in order] if list(map(len, parts)) == list(map(len, indices)) else items
