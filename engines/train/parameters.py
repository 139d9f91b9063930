"""The parameters of a run, which may thaw, freeze or join an optimizer at any step, and need not be the model's."""

from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from engines.errors import UserError
from engines.optimizers import sparse_weights
from engines.runtime.ranks import Ranks
from engines.runtime.run_log import log
from engines.runtime.sharding import is_sharded


class Parameters:
    """DDP exchanges the gradients of the model's parameters that are trained at the start. This does the others'."""

    def __init__(self, model: nn.Module, optimizers: Mapping[str, Optimizer], ranks: Ranks) -> None:
        self._model, self._optimizers, self._ranks = model, optimizers, ranks
        own = set(model.parameters())
        self.outside: list[Tensor] = [parameter for parameter in self.held() if parameter not in own]
        self._trained: set[Tensor] = {each for each in own if each.requires_grad}  # at any time so far
        sparse = list(sparse_weights(model).values())
        self._wrapped = self._trained - set(sparse)
        self._held_count = -1
        self.refresh()
        if self.outside:
            log.warning(
                f"The optimizers hold {len(self.outside)} parameter(s) outside the model. They are trained and "
                "resumed, but eval, infer and export load the model alone. If those need them, make them part of it."
            )
        with torch.no_grad():
            for parameter in self.outside + [weight for weight in sparse if not is_sharded(weight)]:
                parameter.data = parameter.data.to(ranks.device)
                if ranks.count > 1:
                    dist.broadcast(parameter, src=0)

    def held(self, optimizers: Iterable[Optimizer] | None = None) -> list[Tensor]:
        groups = [group for each in optimizers or self._optimizers.values() for group in each.param_groups]
        return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))

    def names(self) -> dict[Tensor, str]:
        names: dict[Tensor, str] = {parameter: name for name, parameter in self._model.named_parameters()}
        return names | {parameter: f"outside:{place}" for place, parameter in enumerate(self.outside)}

    def refresh(self) -> bool:
        """Take note of parameters that have joined an optimizer. Returns whether any had."""
        count = sum([len(group["params"]) for each in self._optimizers.values() for group in each.param_groups])
        if count == self._held_count:
            return False
        names = self.names()
        if any(parameter not in names for parameter in self.held()):
            raise UserError(
                "A parameter was made or replaced during the run, and a resumed run could not find it again. Create it "
                "in build_model or optimizers(). To start a layer afresh, call its reset_parameters()."
            )
        self._held_count, self.all = count, list(names)
        self._unwrapped = [parameter for parameter in self.all if parameter not in self._wrapped]
        return True

    def clear_gradients(self) -> None:
        for parameter in self.all:
            parameter.grad = None

    def exchange_unwrapped(self) -> None:
        """Collective. Like DDP, averages over the ranks, and leaves None where no rank has a gradient."""
        if self._ranks.count == 1 or not self._unwrapped:
            return
        # Signed, so that a rank without a gradient learns from the sum whether to send dense or sparse zeros.
        kinds = [0 if p.grad is None else -1 if p.grad.is_sparse else 1 for p in self._unwrapped]
        dense: dict[torch.dtype, list[Tensor]] = {}
        for parameter, kind in zip(self._unwrapped, self._ranks.sum(kinds), strict=True):
            if kind:
                if parameter.grad is None:
                    parameter.grad = (
                        torch.zeros_like(parameter).to_sparse(1) if kind < 0 else torch.zeros_like(parameter)
                    )
                if kind < 0:
                    parameter.grad = self._ranks.sum_sparse(parameter.grad.coalesce() / self._ranks.count)
                else:
                    dense.setdefault(parameter.dtype, []).append(parameter.grad)
        for gradients in dense.values():
            flat = torch.cat([gradient.flatten() for gradient in gradients]).div_(self._ranks.count)
            dist.all_reduce(flat)
            parts = flat.split([gradient.numel() for gradient in gradients])
            torch._foreach_copy_(gradients, [part.view(g.shape) for part, g in zip(parts, gradients, strict=True)])

    def newly_trained(self) -> list[Tensor]:
        """Those that have a gradient for the first time. The same on every rank, after the exchange."""
        thawed = [p for p in self._unwrapped if p.grad is not None and p not in self._trained]
        self._trained.update(thawed)
        return thawed
