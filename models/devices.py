"""Getting small values onto a device without making the host wait for it.

`torch.tensor(values, device=gpu)`, `new_tensor`, `.to(gpu)` and indexing by a Python list all copy from the host and
then wait until the device has finished everything queued before.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

_MOST_PINNED_BYTES = 2**24  # PyTorch never gives pinned memory back


def sent(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Numbers, an array or a host tensor, on `device`. For values that change from step to step."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type != "cuda":
        return tensor.to(device)  # MPS may read the source of a non-blocking copy after it has been freed
    if tensor.is_cpu and tensor.nbytes <= _MOST_PINNED_BYTES:
        tensor = tensor.contiguous().pin_memory()  # from pageable memory, the driver is free to wait after all
    return tensor.to(device, non_blocking=True)


def constant(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A number or nested sequences of numbers, copied once per device. The result is shared: never write to it."""
    frozen = _as_tuples(values)
    return _cached(frozen, repr(frozen), device, dtype)


def _as_tuples(values: Any) -> Any:
    return tuple(map(_as_tuples, values)) if isinstance(values, Sequence) else values


@lru_cache(maxsize=1024)
def _cached(values: Any, spelling: str, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    """`spelling` keeps 1, 1.0 and True apart, which are equal as keys."""
    with torch.inference_mode(False):  # or a constant first used in evaluation could not be trained with
        return sent(values, device, dtype)
