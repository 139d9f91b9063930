"""What modules hold beside their weights: modes, `requires_grad` flags and buffers, and modules that a task keeps."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engines.errors import UserError
from engines.runtime.batches import tensors_digest
from engines.task import Task

T = TypeVar("T")
Switches = dict[str, dict[str, bool]]


def read_switches(model: nn.Module) -> Switches:
    return {
        "requires_grad": {name: parameter.requires_grad for name, parameter in model.named_parameters()},
        "training": {name: module.training for name, module in model.named_modules()},
    }


def flipped_since(before: Switches, model: nn.Module) -> Switches:
    """Checkpoints hold only these, so that they do not undo an accepted change of what a run starts with."""
    return {
        kind: {name: value for name, value in values.items() if before[kind].get(name) != value}
        for kind, values in read_switches(model).items()
    }


def set_switches(model: nn.Module, switches: Switches) -> None:
    for kind, owners in (("requires_grad", model.named_parameters()), ("training", model.named_modules())):
        for name, owner in owners:
            if name in switches.get(kind, {}):
                setattr(owner, kind, switches[kind][name])


class Buffers:
    """The buffers that a checkpoint holds. They are looked up at each use, because a module may replace its own.

    A snapshot is one flat tensor for each type: torch copies a list of mixed types with a kernel for each member.
    """

    def __init__(self, model: nn.Module) -> None:
        places = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        self._groups = _by_type(places, lambda place: getattr(*place))

    def _live(self) -> list[list[Tensor]]:
        return [[getattr(module, name).detach() for module, name in places] for places in self._groups]

    def snapshot(self) -> list[Tensor]:
        return list(map(_flat, self._live()))

    def restore(self, snapshot: list[Tensor], where: bool | Tensor = True) -> None:
        """If `where` is on the device, the choice is made there."""
        if isinstance(where, Tensor) or where:
            for buffers, saved in zip(self._live(), snapshot, strict=True):
                _fill(buffers, torch.where(where, saved, _flat(buffers)) if isinstance(where, Tensor) else saved)

    def take_from_main(self) -> None:
        """Collective. After it all ranks hold the state that a checkpoint would give back to them."""
        for buffers in self._live():
            flat = _flat(buffers)
            dist.broadcast(flat.view(torch.uint8), src=0)
            _fill(buffers, flat)


@contextmanager
def buffers_kept(module: nn.Module) -> Iterator[None]:
    """Undoes changes in place. Through `.data`, or autograd would object to the changed versions."""
    groups = _by_type([buffer.data for buffer in module.buffers()], lambda buffer: buffer)
    snapshot = list(map(_flat, groups))
    try:
        yield
    finally:
        for buffers, saved in zip(groups, snapshot, strict=True):
            _fill(buffers, saved)


def _by_type(items: Iterable[T], tensor_of: Callable[[T], Tensor]) -> list[list[T]]:
    """Leaves out sparse tensors, such as a graph's edges, which have no flat form."""
    groups: dict[tuple[torch.dtype, torch.device], list[T]] = {}
    for item in items:
        if (tensor := tensor_of(item)).layout == torch.strided:
            groups.setdefault((tensor.dtype, tensor.device), []).append(item)
    return list(groups.values())


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _fill(tensors: list[Tensor], flat: Tensor) -> None:
    parts = flat.split([tensor.numel() for tensor in tensors])
    torch._foreach_copy_(tensors, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)])


class HeldModules:
    """Made straight after `build_model`. Checkpoints hold what differs from then, and so not a large frozen helper."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        self._task, self._model = task, model
        self._ignored: set[str] = set()
        self._as_built = {name: tensors_digest(self._tensors(module)) for name, module in self._modules().items()}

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
            if name in self._as_built and tensors_digest(tensors) != self._as_built[name]:
                del self._as_built[name]  # saved from here on, and so never digested again
            has_changed = name not in self._as_built
            states[name] = {"tensors": tensors if has_changed else {}, "switches": read_switches(module)}
        return states

    def load_state_dict(self, saved: Mapping[str, Any], accept_loss: bool) -> None:
        modules = self._modules()
        for name, state in saved.items():
            if name in modules:
                if state["tensors"]:
                    modules[name].load_state_dict(state["tensors"], strict=False)
                set_switches(modules[name], state["switches"])
            elif state["tensors"] and not accept_loss:
                raise UserError(
                    f"The task had a module self.{name}, but has none at the start, so its weights cannot be restored. "
                    "Create it in build_model, or pass --accept_changes to go on without them."
                )

    def _modules(self) -> dict[str, nn.Module]:
        """Those with something of their own: not the model, its parts, or a mere wrapper of them."""
        held = dict(vars(self._task))
        for name, value in vars(self._task).items():  # in lists and dicts, which may be long ones of data
            items = (
                value.items()
                if isinstance(value, dict)
                else enumerate(value)
                if isinstance(value, list | tuple)
                else ()
            )
            held |= {f"{name}[{key!r}]": item for key, item in islice(items, 100)}
        found = {name: each for name, each in held.items() if isinstance(each, nn.Module)}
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
