"""Bicubic resizing with a deterministic backward pass, which CUDA lacks.

Vision transformers resize their table of position embeddings this way, deep inside their own code.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class BicubicByMatrices(TorchFunctionMode):
    """Inside, bicubic `interpolate` of a tensor that needs a gradient is a matrix product along each axis."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if func is functional.interpolate and options.get("mode") == "bicubic" and args[0].requires_grad:
            return _by_matrices(args[0], lambda images: func(images, *args[1:], **options))
        return func(*args, **options)


def _by_matrices(images: Tensor, resize: Callable[[Tensor], Tensor]) -> Tensor:
    """The resize is linear and separable, so its answers to one lit row or column at a time are its weights."""
    height, width = images.shape[-2:]
    rows, columns = (torch.eye(side, device=images.device) for side in (height, width))
    with torch.autocast(images.device.type, enabled=False):
        down = resize(rows[None, :, :, None].expand(-1, -1, -1, width))[0, :, :, 0]  # (height, new height)
        across = resize(columns[None, :, None, :].expand(-1, -1, height, -1))[0, :, 0]  # (width, new width)
        resized = (down.T @ images.float() @ across).to(images.dtype)
    return resized.contiguous(memory_format=torch.channels_last) if images.stride(1) == 1 else resized
