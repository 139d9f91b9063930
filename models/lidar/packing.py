"""A grid and its maps as a few flat tensors, to travel from a loader's worker to the device.

Building maps reads data-dependent sizes, each of which would make the host wait for a GPU. And a grid holds hundreds of
small tensors, each of which would be passed between processes, pinned and copied on its own.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from models.lidar.kernel_map import KernelMap
from models.lidar.sparse_grid import SparseGrid
from models.lidar.transfer_matrix import Transfer


@dataclass(frozen=True)
class _Slot:
    dtype: str
    start: int
    shape: torch.Size


@dataclass(frozen=True)
class PackedGrid:
    buffers: dict[str, Tensor]  # by dtype
    outline: SparseGrid  # with a _Slot in place of each tensor

    @classmethod
    def of(cls, grid: SparseGrid) -> "PackedGrid":
        parts: dict[str, list[Tensor]] = defaultdict(list)
        sizes: dict[str, int] = defaultdict(int)

        def store(tensor: Tensor) -> _Slot:
            slot = _Slot(str(tensor.dtype), sizes[str(tensor.dtype)], tensor.shape)
            parts[slot.dtype].append(tensor.flatten())
            sizes[slot.dtype] += tensor.numel()
            return slot

        outline = _replaced(grid, Tensor, store)
        return cls({dtype: torch.cat(tensors) for dtype, tensors in parts.items()}, outline)

    def unpack(self) -> SparseGrid:
        def fetch(slot: _Slot) -> Tensor:
            return self.buffers[slot.dtype].narrow(0, slot.start, slot.shape.numel()).view(slot.shape)

        return _replaced(self.outline, _Slot, fetch)


def _replaced(value: Any, kind: type, func: Callable[[Any], Any]) -> Any:
    """A copy with `func` applied to everything of this `kind` inside it."""
    if isinstance(value, kind):
        return func(value)
    if isinstance(value, SparseGrid | KernelMap | Transfer):
        twin = copy.copy(value)
        twin.__dict__ = _replaced(vars(value), kind, func)
        return twin
    if isinstance(value, dict):
        return {key: _replaced(item, kind, func) for key, item in value.items()}
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        items = [_replaced(item, kind, func) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
