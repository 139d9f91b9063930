"""Is this the same data? A fingerprint of its content, which moving it or another processor's rounding leaves alone.

A fingerprint has some of these parts, and two are compared on those that both have:
    samples   the length
    digest    the dataset's own `fingerprint()`
    files     a digest of the content of its `files()`
    indices   a digest of a Subset's, whose dataset's digest is then `whole`
    order     a digest of a sampler's first epoch
    values    `_summary` of tensors, arrays and tables, whole
    probe     `_summary` of a few seeded samples, for a dataset that has nothing better
"""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from engines.files import content_digests, digest
from engines.runtime.batches import map_leaves, tensors_digest
from engines.runtime.loaders import in_worker
from engines.runtime.seeding import derive_seed, seed_host
from engines.streams import epoch_setters

Fingerprint = dict[str, Any]
Summary = list[Any]  # a digest of the shapes and text, then [projection, norm] of each array

_PROBED = 16
_MOST_ARRAYS = 64
_BLOCK = 1 << 16
_WHOLE_TABLE_BYTES = 1 << 28  # of a larger table, evenly spread rows count
# Of an array's norm. Decoding and resizing a picture may differ by a grey level here and there; a stored tensor cannot.
_TOLERANCE = {"probe": 3e-3, "values": 1e-6}
_WHAT_DIFFERS = {
    "digest": "its fingerprint() differs",
    "whole": "the fingerprint() of the Subset's dataset differs",
    "files": "the content of its files differs",
    "indices": "the Subset's indices differ",
    "values": "its values differ",
    "order": "its sampler gives other batches",
    "probe": "samples read with the same seeds differ. If only the augmentation's code has changed, --accept_changes "
    "goes on at the same place; a fingerprint() method on the dataset replaces this check",
}


def fingerprint(dataset: Any, has_workers: bool, start_worker: Any = None) -> Fingerprint:
    """A dataset that is read by workers is probed in one too: it may open a file that must not be open at a fork."""
    if isinstance(dataset, IterableDataset):
        return {"samples": None} | (_declared(dataset) or {})
    probe = _Probe(dataset)
    content = _declared(dataset) or {"probe": in_worker(probe, start_worker) if has_workers else probe()}
    return {"samples": len(dataset)} | subset_part(dataset) | content


def subset_part(dataset: Any) -> Fingerprint:
    """Which of its dataset's samples a Subset takes."""
    if not isinstance(dataset, Subset):
        return {}
    inner = subset_part(dataset.dataset).get("indices", "")
    return {"indices": digest(np.asarray(dataset.indices, np.int64).tobytes(), inner)[:16]}


def _declared(dataset: Any) -> Fingerprint | None:
    """What can be told without reading a sample."""
    found = {"digest": str(dataset.fingerprint())} if callable(getattr(dataset, "fingerprint", None)) else {}
    if callable(getattr(dataset, "files", None)):
        found["files"] = digest(*content_digests(dataset.files()))[:16]
    if found:
        return found
    if type(dataset) is Subset and (inner := _declared(dataset.dataset)):
        return {"whole" if key == "digest" else key: part for key, part in inner.items()} | subset_part(dataset)
    if type(dataset) is ConcatDataset and all(parts := [_declared(part) or {} for part in dataset.datasets]):
        return None if any("values" in part for part in parts) else {"digest": digest(repr(parts))[:16]}
    if type(dataset) is TensorDataset or isinstance(dataset, torch.Tensor | np.ndarray):
        return {"values": [_summary(getattr(dataset, "tensors", dataset), exact_integers=True)]}
    is_table = isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))
    return {"values": _table_values(dataset)} if is_table else None


def _table_values(table: Any) -> list[Summary]:
    """A `datasets` table's own fingerprint changes with its files' times, and with the code that made it."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def leaves(array: Any) -> list[Any]:
        if isinstance(array, pa.ExtensionArray | pa.DictionaryArray):
            return leaves(array.storage if isinstance(array, pa.ExtensionArray) else array.dictionary_decode())
        if isinstance(array, pa.StructArray):
            return [leaf for field in array.flatten() for leaf in leaves(field)]
        if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            return leaves(array.value_lengths()) + leaves(array.flatten())
        if pa.types.is_string(array.type):  # a file's folder may move
            array = pc.replace_substring_regex(array, r"^/\S*/", "")
        values = array.to_numpy(zero_copy_only=False)
        return [torch.tensor(values) if values.dtype.kind in "biuf" else digest(repr(values.tolist()))]

    stride = table.data.nbytes // _WHOLE_TABLE_BYTES + 1
    rows = table.with_format("arrow").select(range(0, len(table), stride))
    batches = rows.iter(max(len(rows) // 16, 1024))
    return [_summary([leaves(column.combine_chunks()) for column in batch.columns], True) for batch in batches]


class _Probe:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __call__(self, request: object = None) -> list[Summary | None]:
        for set_epoch in epoch_setters(self._dataset):
            seed_host(derive_seed("probe"))
            set_epoch(0)
        size, count = len(self._dataset), min(len(self._dataset), _PROBED)
        spans = [range(place * size // count, (place + 1) * size // count) for place in range(count)]
        indices = [span[derive_seed("probe", span.start) % len(span)] for span in spans]
        found = list(map(self._read, indices))
        if list(map(self._read, indices[:2])) == found[:2]:
            return found
        # It draws from a generator of its own. What is the same in two readings, such as a label, still tells.
        pairs = zip(found, map(self._read, indices), strict=True)
        return [
            one and other and [a if a == b else None for a, b in zip(one, other, strict=False)] for one, other in pairs
        ]

    def _read(self, index: int) -> Summary | None:
        seed_host(derive_seed("probe", index))
        with suppress(Exception):  # training will name it, and its repair is no change of data
            return _summary(self._dataset[index])
        return None


def _summary(sample: Any, exact_integers: bool = False) -> Summary:
    words: list[str] = []
    arrays: list[Any] = []
    numbers: list[Any] = []

    def add(leaf: Any) -> Any:
        if isinstance(leaf, Image.Image) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"):
            leaf = np.asarray(leaf)
        if isinstance(leaf, torch.Tensor) and exact_integers and not leaf.is_floating_point():
            words.append(tensors_digest({"": leaf}))
        elif isinstance(leaf, torch.Tensor) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"):
            words.append(str(tuple(leaf.shape)))
            arrays.append(leaf.detach().to_dense() if isinstance(leaf, torch.Tensor) else leaf)
        elif isinstance(leaf, float | np.floating):
            numbers.append(leaf)
        elif isinstance(leaf, str | os.PathLike):  # a file's folder may move
            words.append(os.path.basename(leaf) if os.path.exists(leaf) else os.fspath(leaf))  # noqa: PTH110, PTH119
        elif isinstance(leaf, Number | bytes):
            words.append(str(leaf))
        elif isinstance(leaf, np.ndarray):
            map_leaves(leaf.tolist(), add)
        return leaf

    map_leaves(sample, add)
    return [digest("\0".join(words))[:16], *map(_projection, [np.array(numbers), *arrays[:_MOST_ARRAYS]])]


def _projection(array: Any) -> list[float]:
    """Onto a fixed random direction, and the norm. Any real change moves it far more than rounding does."""
    flat, projection, squares = array.reshape(-1), 0.0, 0.0
    direction = np.random.RandomState(0).uniform(-1, 1, min(len(flat), _BLOCK))
    for number, start in enumerate(range(0, len(flat), _BLOCK)):
        part = flat[start : start + _BLOCK]
        values = part.cpu().real.double().numpy() if isinstance(part, torch.Tensor) else part.astype(np.float64)
        values = np.nan_to_num(values, nan=0.5, posinf=0.25, neginf=-0.25)
        projection += float(values @ np.roll(direction, number)[: len(values)])
        squares += float(values @ values)
    return [projection, squares**0.5]


def _agree(old: Sequence[Summary | None], new: Sequence[Summary | None], tolerance: float) -> bool:
    for one, other in zip(old, new, strict=False):
        if one and other:
            pairs = [(a, b) for a, b in zip(one[1:], other[1:], strict=False) if a and b]
            has_moved = any(abs(a[0] - b[0]) > tolerance * max(a[1], b[1]) for a, b in pairs)
            if has_moved or (one[0] and other[0] and one[0] != other[0]):
                return False
    return True


def changed_data(stored: Mapping[str, Fingerprint], current: Mapping[str, Fingerprint]) -> list[str]:
    """One line for each data set that differs."""
    changes = [f"'{name}' is {'gone' if name in stored else 'new'}" for name in sorted(stored.keys() ^ current.keys())]
    for name in filter(current.__contains__, stored):
        old, new = stored[name], current[name]
        for part in filter(new.__contains__, old):
            if not (_agree(old[part], new[part], _TOLERANCE[part]) if part in _TOLERANCE else old[part] == new[part]):
                changes.append(f"'{name}': {_WHAT_DIFFERS.get(part) or f'{old[part]} {part} -> {new[part]} {part}'}")
                break
    return changes
