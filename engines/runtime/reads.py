"""Recording which attributes of an object some code reads, and telling which it has changed."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from numbers import Number
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from engines.runtime.private_apis import write_count

_DEEPEST, _LONGEST = 5, 32  # of what `state_of` follows; of a longer list, so many items are looked at
_read: dict[int, set[str]] = {}


@contextmanager
def recording_reads(owner: Any) -> Iterator[set[str]]:
    """Collects the names that are read in the block. Reading `__dict__` counts as reading them all."""
    kind: Any = type(owner)
    names = _read.setdefault(id(owner), set())
    owner.__class__ = _recording(kind)
    try:
        yield names
    finally:
        owner.__class__ = kind
        del _read[id(owner)]


@cache
def _recording(kind: type) -> type:
    def get(self: Any, name: str) -> Any:
        value = kind.__getattribute__(self, name)  # type: ignore[call-arg]
        _read.get(id(self), set()).update(value if name == "__dict__" else [name])
        return kind if name == "__class__" else value

    def reduce(self: Any, protocol: int) -> Any:
        """It is pickled and copied as its own class, as when `datasets` hashes a task's method."""
        recording, self.__class__ = type(self), kind
        try:
            return self.__reduce_ex__(protocol)
        finally:
            self.__class__ = recording

    members = {"__getattribute__": get, "__reduce_ex__": reduce, "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), members)


def state_of(value: Any, aside: Collection[object] = (), depth: int = 0) -> Any:
    """Equal before and after unless `value` or what it holds, `aside` from those, was changed. Cheap, not thorough."""
    if value is None or isinstance(value, Number | str | bytes):
        return value if value == value else "nan"
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else write_count(value)
    if isinstance(value, np.ndarray):
        return id(value), value.shape, value.flat[:: value.size // _LONGEST + 1].tobytes()
    is_metric = hasattr(type(value), "metric_state")  # torchmetrics' objects, which the engine joins
    if depth == _DEEPEST or is_metric or any(value is each for each in aside):
        return id(value)
    if isinstance(value, MethodType | FunctionType):  # the attributes that it names, of its object or its closure's
        cells = [cell.cell_contents for cell in value.__closure__ or () if not repr(cell).endswith("empty>")]
        held = [getattr(owner, "__dict__", {}) for owner in (getattr(value, "__self__", None), *cells)]
        return [
            state_of(each[name], aside, depth + 1) for each in held for name in value.__code__.co_names if name in each
        ]
    if isinstance(value, Mapping) and len(value) <= 4 * _LONGEST:
        return {key: state_of(item, aside, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = value[:: len(value) // _LONGEST + 1]
        return len(value), [state_of(item, aside, depth + 1) for item in items]
    if isinstance(value, Mapping | set):
        return id(value), len(value)
    return state_of(vars(value), aside, depth) if _is_plain_object(value) else id(value)


def _is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and type(value).__module__ != "builtins"
