"""Batches of any shape: moving them, and what a loader hands to the loop."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from engines.files import digest


def map_leaves(batch: Any, func: Callable[[Any], Any]) -> Any:
    """Rebuild dicts, lists, tuples and dataclasses with `func` applied to everything else."""
    if isinstance(batch, Tensor):
        return func(batch)
    if isinstance(batch, list | tuple):
        items = [map_leaves(item, func) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, MutableMapping):
        result = copy.copy(batch)
        result.update({key: map_leaves(value, func) for key, value in batch.items()})
        return result
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type) and not hasattr(batch, "to"):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, map_leaves(getattr(batch, field.name), func))
        return record
    return func(batch)


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=device.type == "cuda")  # MPS may read the source after it is freed
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(batch, move)


@dataclasses.dataclass(slots=True)
class Loaded:
    """A loader's answer to one request. Failures travel as values, so that they surface at their own step."""

    request: Any
    batch: Any = None
    failure: str | None = None
    skipped: dict[str, str] | None = None  # unreadable sample -> cause
    resume_state: Any = None  # an iterable dataset's state after this step
    is_data_at_fault: bool = True  # false for a failure that no repair of the data would cure

    @classmethod
    def out_of_memory(cls, request: Any, place: str) -> "Loaded":
        advice = "Lower train.num_workers, train.prefetch or the samples' size, and run the same command again."
        return cls(request, failure=f"Ran out of memory while reading {place}. {advice}", is_data_at_fault=False)

    def pin_memory(self) -> "Loaded":
        """Called by the DataLoader's pinning thread."""
        self.batch = map_leaves(self.batch, lambda leaf: leaf.pin_memory() if isinstance(leaf, Tensor) else leaf)
        return self


def read_values(tensors: list[Any]) -> list[float]:
    """One transfer from the device for all of them."""
    on_device = [value.reshape(()) for value in tensors if isinstance(value, Tensor) and not value.is_cpu]
    fetched = iter(torch.stack(on_device).tolist() if on_device else ())
    return [
        value if not isinstance(value, Tensor) else value.item() if value.is_cpu else next(fetched) for value in tensors
    ]


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """Of their names, shapes, types and every bit."""
    parts = []
    for name, value in tensors.items():
        value = (value.dequantize() if value.is_quantized else value.to_dense()).detach().cpu().contiguous()
        parts.append(digest(f"{name}{value.shape}{value.dtype}", value.reshape(-1).view(torch.uint8).numpy().data))
    return digest(*parts)
