"""Keeping a model's buffers (batch-norm statistics and the like) clean, and equal across ranks."""

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Buffers:
    """The buffers that a checkpoint holds. They are looked up at each use, because a module may replace its own."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]

    def _live(self) -> list[Tensor]:
        return [getattr(module, name).detach() for module, name in self._places]

    def snapshot(self) -> list[Tensor]:
        live = self._live()
        copies = [torch.empty_like(buffer) for buffer in live]
        if live:
            torch._foreach_copy_(copies, live)
        return copies

    def restore(self, snapshot: list[Tensor], where: Tensor | None = None) -> None:
        """With `where`, a boolean on the device, the choice is made there."""
        for buffer, saved in zip(self._live(), snapshot, strict=True):
            if where is None:
                buffer.copy_(saved)
            else:
                torch.where(where, saved, buffer, out=buffer)

    def take_from_main(self) -> None:
        """Collective. After it all ranks hold the state that a checkpoint would give back to them."""
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for buffer in self._live():
            by_type.setdefault(buffer.dtype, []).append(buffer)
        for buffers in by_type.values():
            flat = torch.cat([buffer.flatten() for buffer in buffers])
            dist.broadcast(flat.view(torch.uint8), src=0)
            parts = flat.split([buffer.numel() for buffer in buffers])
            torch._foreach_copy_(buffers, [part.view(b.shape) for part, b in zip(parts, buffers, strict=True)])
