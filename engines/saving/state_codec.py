"""Nested state as JSON plus a flat set of tensors, so that nothing in a checkpoint is a pickle."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engines.errors import UserError


def pack(value: Any, tensors: dict[str, Tensor], path: str = "state") -> Any:
    """The JSON form of `value`; its tensors and arrays are added to `tensors`."""
    if isinstance(value, Tensor) and value.is_sparse:  # such as the momentum of a sparse embedding
        parts = [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
        return {"sparse": pack(parts, tensors, path)}
    if isinstance(value, Tensor | np.ndarray):
        key = f"{len(tensors)}:{path}"
        tensors[key] = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return {"tensor" if isinstance(value, Tensor) else "array": key}
    if isinstance(value, Mapping):  # as pairs, because keys need not be strings
        pairs = [[pack(key, tensors, path), pack(item, tensors, f"{path}/{key}")] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [pack(item, tensors, f"{path}/{index}") for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(
        f"Cannot checkpoint {path}, a {type(value).__name__}. Use tensors, arrays, numbers, text, dicts and lists."
    )


def unpack(packed: Any, tensors: Mapping[str, Tensor]) -> Any:
    match packed:
        case {"tensor": key}:
            return tensors[key].clone()  # loaded tensors may be views of the file
        case {"array": key}:
            return tensors[key].numpy().copy()
        case {"dict": pairs}:
            return {unpack(key, tensors): unpack(item, tensors) for key, item in pairs}
        case {"counter": pairs}:  # MultiStepLR's milestones
            return Counter(unpack({"dict": pairs}, tensors))
        case {"sparse": parts}:
            indices, values, shape, is_coalesced = unpack(parts, tensors)
            return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=True)
        case {"tuple": items}:
            return tuple(unpack(item, tensors) for item in items)
        case list():
            return [unpack(item, tensors) for item in packed]
    return packed
