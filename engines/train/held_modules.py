"""Modules that a task keeps as its attributes, beside the model: a teacher, an SWA average, a loss with statistics."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from engines.errors import warn
from engines.task import Task


class HeldModules:
    """Checkpoints hold those that training has changed, and so not a large frozen helper."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        self._task, self._model = task, model
        self._at_start = {name: _digest(state) for name, state in self._states().items()}

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        return {name: state for name, state in self._states().items() if _digest(state) != self._at_start.get(name)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, state in saved.items():
            if isinstance(module := vars(self._task).get(name), nn.Module):
                module.load_state_dict(state, strict=False)
            else:
                warn(
                    f"The task had a module self.{name}, but has none at the start, so this resume is not exact. "
                    "Create it in build_model."
                )

    def _states(self) -> dict[str, dict[str, Tensor]]:
        inside = set(self._model.modules())
        held = {
            name: each for name, each in vars(self._task).items() if isinstance(each, nn.Module) and each not in inside
        }
        known = {*self._model.parameters(), *self._model.buffers()} if held else set()
        states = {
            name: {
                key: tensor
                for key, tensor in module.state_dict(keep_vars=True).items()
                if isinstance(tensor, Tensor) and tensor not in known and not nn.parameter.is_lazy(tensor)
            }
            for name, module in held.items()
        }
        return {name: state for name, state in states.items() if state}


@torch.no_grad()
def _digest(state: Mapping[str, Tensor]) -> str:
    return repr([tensor.float().sum().item() for tensor in state.values()])  # as text, so that NaN equals NaN
