"""From gradients to new weights: clip, guard against non-finite values, and step an objective's optimizers."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from engines.errors import UserError
from engines.runtime.ranks import Ranks
from engines.runtime.sharding import whole
from engines.train.gradients import Gradients, Update, Work
from engines.train.prepared import Prepared


class OptimizerStep:
    """Every method is collective, and decides alike on all ranks."""

    def __init__(self, names: Sequence[str], clip_norm: float | None, prepared: Prepared, ranks: Ranks) -> None:
        self._optimizers = [prepared.optimizers[name] for name in names]
        self._accelerated = {prepared.optimizers[name]: prepared.accelerated[name] for name in names}
        self._clip_norm, self._prepared, self._ranks = clip_norm, prepared, ranks
        self._needs_closure = any(map(_needs_closure, self._optimizers))
        if self._needs_closure and (len(names) > 1 or prepared.scaler or prepared.sharded):
            raise UserError(
                "An optimizer that evaluates the loss itself, such as LBFGS, must be its objective's only one, and "
                "cannot run with precision=fp16 or train.sharded. Use bf16 or full precision, unsharded."
            )

    def __call__(
        self, loss: Tensor, update: Update, on_device: bool, gradients: Gradients, work: Work
    ) -> bool | Tensor:
        """Returns whether it was skipped. `on_device`, fused optimizers decide that, and the host need not wait."""
        scaler, optimizers = self._prepared.scaler, self._optimizers
        if scaler:
            optimizers = [optimizer for optimizer in optimizers if self._gradients([optimizer])]
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
        whole_loss, update.gradient_norm = self._measure_and_clip(loss, on_device)
        if on_device:
            skipped = ~(whole_loss + update.gradient_norm).isfinite()
            for optimizer in optimizers:
                self._step_unless(optimizer, skipped)
        elif not (skipped := not math.isfinite(whole_loss + update.gradient_norm)):
            if self._needs_closure:
                skipped = not self._search(whole_loss, partial(gradients.accumulate, work, Update(0, "", ())))
            else:
                for optimizer in optimizers:
                    self._accelerated[optimizer].step()
        update.faulty = _rescale(scaler, skipped, whole_loss, loss.device) if scaler and optimizers else skipped
        return skipped

    def _step_unless(self, optimizer: Any, skip: Tensor) -> None:
        """The protocol by which GradScaler has a fused optimizer skip its update."""
        optimizer.grad_scale, optimizer.found_inf = None, skip.float()
        try:
            self._accelerated[optimizer].step()
        finally:
            del optimizer.grad_scale, optimizer.found_inf

    def _search(self, first_loss: float, again: Callable[[], Tensor]) -> bool:
        """Step an optimizer that evaluates the loss itself. If it leaves finite ground, go back and forget its path."""
        (optimizer,) = self._optimizers
        parameters = self._prepared.parameters.held([optimizer])
        before, known = [parameter.detach().clone() for parameter in parameters], [first_loss]
        self._accelerated[optimizer].step(
            lambda: torch.tensor(known.pop() if known else self._measure_and_clip(again(), on_device=False)[0])
        )
        if all(parameter.isfinite().all() for parameter in parameters):
            return True
        with torch.no_grad():
            torch._foreach_copy_(parameters, before)
        optimizer.state.clear()
        return False

    def _measure_and_clip(self, loss: Tensor, on_device: bool) -> tuple[Any, Any]:
        """The global batch's loss and its gradient's norm, as tensors `on_device` and else as numbers."""
        gradients, limit = self._gradients(self._optimizers), self._clip_norm
        if self._ranks.count > 1:  # gradients are already shared, but a loss can be non-finite with finite gradients
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) / self._ranks.count
            dist.all_reduce(loss)
        if not gradients:
            norm = torch.zeros_like(loss)
        elif self._prepared.sharded:
            norm = whole(nn.utils.get_total_norm(gradients))
        elif loss.is_cpu and not (limit or on_device):  # it is only looked at
            return loss.item(), math.hypot(*[part.item() for part in torch._foreach_norm(gradients)])
        else:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if on_device:
            if limit and gradients:
                torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1))
            return loss, norm
        loss_value, norm_value = (loss.item(), norm.item()) if norm.is_cpu else torch.stack([loss, norm]).tolist()
        if limit and limit < norm_value < math.inf:
            torch._foreach_mul_(gradients, limit / (norm_value + 1e-6))
        return loss_value, norm_value

    def _gradients(self, optimizers: Sequence[Optimizer]) -> list[Tensor]:
        """Dense tensors that scale the gradients when scaled in place."""
        if len(optimizers) > 1:
            held = self._prepared.parameters.held(optimizers)
        else:
            held = [parameter for group in optimizers[0].param_groups for parameter in group["params"]]
        found = []
        for parameter in held:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:  # an index may be listed several times, which would understate the norm
                    parameter.grad = gradient.coalesce()
                    gradient = parameter.grad._values()
                found.append(gradient)
        return found


def _rescale(scaler: torch.amp.GradScaler, skipped: Any, loss: Any, device: torch.device) -> Any:
    """Whether a skip was a fault. An fp16 overflow is the scaler finding its range, until it has none to give up."""
    one = torch.ones((), device=device)
    is_skipped, scale = one.bool() & skipped, scaler.scale(one)
    overflowed = is_skipped & (one * loss).isfinite() & (scale > 1)
    scaler.update()
    after_skip = torch.where(overflowed, scale * scaler.get_backoff_factor(), scale)
    scaler.update(torch.where(is_skipped, after_skip, scaler.scale(one)))
    return is_skipped & ~overflowed


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
