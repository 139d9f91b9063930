"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from engines.runtime.sharding import laid_out_like, reshard


class WeightAverage:
    """Follows the trainable parameters and floating-point buffers.

    torch's AveragedModel deep-copies the model, which doubles frozen weights and fails on sharded ones.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._decay = model, decay
        self._averages = {name: tensor.detach().clone() for name, tensor in self._followed().items()}

    def _followed(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in self._model.state_dict(keep_vars=True).items()
            if tensor.is_floating_point() and (tensor.requires_grad or not isinstance(tensor, nn.Parameter))
        }

    @torch.no_grad()
    def update(self, finished_steps: int) -> None:
        # The decay starts low, so that a short run's average is not mostly its random initial weights.
        decay = min(self._decay, finished_steps / (finished_steps + 9))
        torch._foreach_lerp_(_local(self._averages), _local(self._followed()), 1 - decay)

    def state_dict(self) -> dict[str, Tensor]:
        return self._model.state_dict() | self._averages

    def load_state_dict(self, weights: Mapping[str, Tensor]) -> None:
        self._averages = {name: laid_out_like(average, weights[name]) for name, average in self._averages.items()}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the averages into the model for the duration."""
        live = _local(self._followed())
        with torch.no_grad():
            trained = [tensor.clone() for tensor in live]
            torch._foreach_copy_(live, _local(self._averages))
        try:
            yield
        finally:
            reshard(self._model)
            with torch.no_grad():
                torch._foreach_copy_(live, trained)


def _local(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    return [tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors.values()]  # type: ignore[attr-defined]
