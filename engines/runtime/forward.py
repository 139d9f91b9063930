"""The one module through which a task's code reaches the model."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from engines.runtime.devices import precision_on

T = TypeVar("T")
_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Forward(nn.Module):
    """Runs a function of the model as one forward pass, under autocast.

    This is the module that DDP or FSDP2 wraps. A task gets the plain model and may call it any number of times, or
    reach into it, yet can never bypass the wrapper and leave gradients unsynchronised.
    """

    def __init__(self, model: nn.Module, precision: str | None, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.precision = precision_on(device, precision)
        self._autocast_type = _AUTOCAST_TYPES.get(self.precision)
        self._device_type = device.type

    def forward(self, func: Callable[[nn.Module], T]) -> T:
        if self._autocast_type is None:
            return func(self.model)
        with torch.autocast(self._device_type, self._autocast_type):
            return func(self.model)
