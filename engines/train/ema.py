"""Averaged weights, which evaluation and inference use in place of the trained ones."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from engines.runtime.sharding import laid_out_like, reshard


class WeightAverage:
    """An exponential moving average of the floating-point buffers and of each parameter once it has been trained.

    torch's AveragedModel deep-copies the model, which doubles frozen weights and fails on sharded ones.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._decay = model, decay
        self._averages: dict[str, Tensor] = {}
        self._places: list[tuple[nn.Module, str]] = []  # looked up at each use, as a module may replace its buffers
        self.follow(
            [
                name
                for name, tensor in self._tensors().items()
                if tensor.is_floating_point() and (tensor.requires_grad or not isinstance(tensor, nn.Parameter))
            ]
        )

    @property
    def followed(self) -> list[str]:
        return list(self._averages)

    def _tensors(self) -> dict[str, Tensor]:
        saved = self._model.state_dict(keep_vars=True)
        masks = {f"{name.removesuffix('_orig')}_mask" for name in saved if name.endswith("_orig")}  # torch's pruning
        return {name: value for name, value in saved.items() if not name.endswith("_extra_state") and name not in masks}

    def follow(self, names: Collection[str]) -> None:
        """Start these averages at the present values."""
        places = {
            id(tensor): (module, name)
            for module in self._model.modules()
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
        }
        for name, tensor in self._tensors().items():
            if name in names and name not in self._averages and id(tensor) in places:
                # In half precision, a step of a thousandth of the difference rounds to nothing.
                self._averages[name] = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
                self._places.append(places[id(tensor)])

    def follow_parameters(self, parameters: Collection[Tensor]) -> None:
        wanted = set(parameters)
        self.follow({name for name, tensor in self._tensors().items() if tensor in wanted})

    def _live(self) -> list[Tensor]:
        return _local([getattr(module, name) for module, name in self._places])

    @torch.no_grad()
    def update(self, finished_steps: int) -> None:
        # The decay starts low, so that a short run's average is not mostly its random initial weights.
        decay = min(self._decay, finished_steps / (finished_steps + 9))
        averages = _local(list(self._averages.values()))
        live = [tensor.to(average.dtype) for tensor, average in zip(self._live(), averages, strict=True)]
        torch._foreach_lerp_(averages, live, 1 - decay)

    def state_dict(self) -> dict[str, Any]:
        return self._model.state_dict() | self._averages

    def load_state_dict(self, weights: Mapping[str, Tensor]) -> None:
        self._averages = {
            name: laid_out_like(average, weights[name].to(average.dtype)) for name, average in self._averages.items()
        }

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the averages into the model for the duration."""
        live = self._live()
        with _put_back(live):
            with torch.no_grad():
                for tensor, average in zip(live, _local(list(self._averages.values())), strict=True):
                    tensor.copy_(average)
            try:
                yield
            finally:
                reshard(self._model)


class OptimizerAverage:
    """The average that schedule-free optimizers (Defazio et al., 2024) swap in with `eval()` and out with `train()`."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Any]) -> None:
        self._model, self._optimizers = model, optimizers

    def update(self, finished_steps: int) -> None:
        """The optimizers have done it."""

    def state_dict(self) -> dict[str, Any]:
        with self.applied():
            saved = self._model.state_dict()
            return {name: value.clone() if isinstance(value, Tensor) else value for name, value in saved.items()}

    @contextmanager
    def applied(self) -> Iterator[None]:
        # The way there and back rounds, which would make the weights depend on when a run saved or evaluated.
        held = [p for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]]
        with _put_back(_local(held)):
            for optimizer in self._optimizers:
                optimizer.eval()
            try:
                yield
            finally:
                reshard(self._model)
                for optimizer in self._optimizers:
                    optimizer.train()


@contextmanager
def _put_back(tensors: list[Tensor]) -> Iterator[None]:
    kept = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            torch._foreach_copy_(tensors, kept)


def _local(tensors: Sequence[Any]) -> list[Tensor]:
    return [tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
