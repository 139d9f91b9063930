"""Modules that a task keeps as its attributes, beside the model: a teacher, an SWA average, a loss with statistics."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from engines.errors import warn
from engines.task import Task
from engines.train.switches import read_switches, set_switches


class HeldModules:
    """Made straight after `build_model`. Checkpoints hold what differs from then, and so not a large frozen helper."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        self._task, self._model = task, model
        self._ignored: set[str] = set()
        self._as_built = {name: _digest(self._tensors(module)) for name, module in self._modules().items()}

    def on(self, device: torch.device) -> list[nn.Module]:
        return [each for each in self._modules().values() if all(buffer.device == device for buffer in each.buffers())]

    @contextmanager
    def ignoring_new(self) -> Iterator[None]:
        """For an evaluation, which may build a metric's network when it first needs it."""
        before = self._modules()
        yield
        self._ignored |= self._modules().keys() - before.keys()

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for name, module in self._modules().items():
            tensors = self._tensors(module)
            has_changed = _digest(tensors) != self._as_built.get(name)
            states[name] = {"tensors": tensors if has_changed else {}, "switches": read_switches(module)}
        return states

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        modules = self._modules()
        for name, state in saved.items():
            if name in modules:
                if state["tensors"]:
                    modules[name].load_state_dict(state["tensors"], strict=False)
                set_switches(modules[name], state["switches"])
            elif state["tensors"]:
                warn(
                    f"The task had a module self.{name}, but has none at the start, so its weights are not restored. "
                    "Create it in build_model."
                )

    def _modules(self) -> dict[str, nn.Module]:
        """Those with something of their own: not the model, its parts, or a mere wrapper of them."""
        found = {name: each for name, each in vars(self._task).items() if isinstance(each, nn.Module)}
        inside = set(self._model.modules()) if found else set()
        return {
            name: module
            for name, module in found.items()
            if name not in self._ignored and module not in inside and self._tensors(module)
        }

    def _tensors(self, module: nn.Module) -> dict[str, Tensor]:
        known = {*self._model.parameters(), *self._model.buffers()}
        return {
            key: tensor
            for key, tensor in module.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and tensor not in known and not nn.parameter.is_lazy(tensor)
        }


@torch.no_grad()
def _digest(tensors: Mapping[str, Tensor]) -> str:
    return repr([tensor.float().sum().item() for tensor in tensors.values()])  # as text, so that NaN equals NaN
