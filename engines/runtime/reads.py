"""Recording which attributes of an object some code reads, and telling which it has changed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np
import torch

from engines.runtime.private_apis import write_count

_DEEPEST, _LONGEST = 5, 32  # of what `state_of` follows; a longer container counts by its length and ends


@contextmanager
def recording_reads(owner: Any) -> Iterator[set[str]]:
    """Collects the names that are read in the block. Reading `__dict__` counts as reading them all."""
    names: set[str] = set()
    kind = type(owner)

    def get(self: Any, name: str) -> Any:
        value = kind.__getattribute__(self, name)
        names.update(value if name == "__dict__" else [name])
        return kind if name == "__class__" else value

    owner.__class__ = type(kind.__name__, (kind,), {"__getattribute__": get, "__module__": kind.__module__})
    try:
        yield names
    finally:
        owner.__class__ = kind


def state_of(value: Any, depth: int = 0) -> Any:
    """Equal before and after unless `value`, or something that it holds, was changed. Cheap, so not thorough."""
    if value is None or isinstance(value, Number | str | bytes):
        return value if value == value else "nan"
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else write_count(value)
    if isinstance(value, np.ndarray):
        return id(value), value.shape, value.flat[:: value.size // _LONGEST + 1].tobytes()
    if depth == _DEEPEST:
        return id(value)
    if isinstance(value, Mapping) and len(value) <= _LONGEST:
        return {key: state_of(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = value if len(value) <= _LONGEST else (value[0], value[-1])
        return len(value), [state_of(item, depth + 1) for item in items]
    if isinstance(value, Mapping | set):
        return id(value), len(value)
    return state_of(vars(value), depth + 1) if _is_plain_object(value) else id(value)


def _is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and type(value).__module__ != "builtins"
