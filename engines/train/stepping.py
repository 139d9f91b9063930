"""From gradients to new weights: clip, guard against non-finite values, and step an objective's optimizers."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from engines.errors import UserError
from engines.runtime.ranks import Ranks
from engines.runtime.sharding import whole
from engines.train.accumulation import Update
from engines.train.learner import Learner

_WRAPPER_CODE = Optimizer.profile_hook_step(lambda: None).__code__


class Stepper:
    """Every method is collective, and decides alike on all ranks."""

    def __init__(
        self, optimizers: Sequence[Optimizer], clip_norm: float | None, learner: Learner, ranks: Ranks
    ) -> None:
        self._optimizers, self._clip_norm, self._learner, self._ranks = optimizers, clip_norm, learner, ranks
        self.needs_closure = any(map(_needs_closure, optimizers))
        if self.needs_closure and (len(optimizers) > 1 or learner.scaler or learner.sharded):
            raise UserError(
                "An optimizer that evaluates the loss itself, such as LBFGS, must be its objective's only one, and "
                "cannot run with precision=fp16 or train.sharded. Use bf16 or full precision, unsharded."
            )

    def on_device(self, loss: Tensor, update: Update) -> Tensor:
        """Leaves it to fused optimizers to skip, so that the host need not wait. Returns whether they did."""
        scaler, gradients = self._learner.scaler, self._gradients(self._optimizers)
        if scaler:
            self._unscale(scaler)
        update.gradient_norm = norm = self._norm(gradients, loss)
        loss = self._global(loss)
        update.faulty = skipped = ~(norm + loss).isfinite()
        if self._clip_norm and gradients:
            torch._foreach_mul_(gradients, (self._clip_norm / (norm + 1e-6)).clamp(max=1))
        for optimizer in self._optimizers:
            _step_unless(optimizer, skipped)
        if scaler and gradients:  # the same rule as in `on_host`
            one = torch.ones((), device=loss.device)
            scale = scaler.scale(one)
            overflowed = skipped & loss.isfinite() & (scale > 1)
            update.faulty = skipped & ~overflowed
            scaler.update()
            after_skip = torch.where(overflowed, scale * scaler.get_backoff_factor(), scale)
            scaler.update(torch.where(skipped, after_skip, scaler.scale(one)))
        return skipped

    def _unscale(self, scaler: torch.amp.GradScaler) -> list[Optimizer]:
        """Returns the optimizers that have gradients."""
        optimizers = [optimizer for optimizer in self._optimizers if self._gradients([optimizer])]
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        return optimizers

    def on_host(self, loss: Tensor, update: Update, accumulate_again: Callable[[], Tensor]) -> bool:
        """Returns whether the update was skipped."""
        scaler = self._learner.scaler
        optimizers = self._unscale(scaler) if scaler else self._optimizers
        loss_value, update.gradient_norm = self._measure_and_clip(loss)
        if math.isfinite(loss_value) and math.isfinite(update.gradient_norm):
            if self.needs_closure:
                update.faulty = not self._search(loss_value, accumulate_again)
                return update.faulty
            for optimizer in optimizers:
                _step(optimizer)
            if scaler and optimizers:
                scaler.update()
            return False
        # An fp16 overflow is the scaler finding its range, until it has no range left to give up.
        update.faulty = not (scaler and math.isfinite(loss_value) and scaler.get_scale() > 1)
        if scaler and optimizers:
            scaler.update(scaler.get_scale() * (1 if update.faulty else scaler.get_backoff_factor()))
        return True

    def _search(self, first_loss: float, accumulate_again: Callable[[], Tensor]) -> bool:
        """Step an optimizer that evaluates the loss itself. If it leaves finite ground, go back and forget its path."""
        (optimizer,) = self._optimizers
        parameters = self._learner.parameters.held([optimizer])
        before, known = [parameter.detach().clone() for parameter in parameters], [first_loss]

        def closure() -> Any:
            return torch.tensor(known.pop() if known else self._measure_and_clip(accumulate_again())[0])

        optimizer.step(closure)
        if all(parameter.isfinite().all() for parameter in parameters):
            return True
        with torch.no_grad():
            torch._foreach_copy_(parameters, before)
        optimizer.state.clear()
        return False

    def _measure_and_clip(self, loss: Tensor) -> tuple[float, float]:
        gradients = self._gradients(self._optimizers)
        if loss.is_cpu and gradients and not (self._clip_norm or self._learner.sharded):  # it is only looked at
            return self._global(loss).item(), math.hypot(*[norm.item() for norm in torch._foreach_norm(gradients)])
        norm, loss = self._norm(gradients, loss), self._global(loss)
        loss_value, norm_value = (loss.item(), norm.item()) if norm.is_cpu else torch.stack([loss, norm]).tolist()
        if self._clip_norm and self._clip_norm < norm_value < math.inf:
            torch._foreach_mul_(gradients, self._clip_norm / (norm_value + 1e-6))
        return loss_value, norm_value

    def _gradients(self, optimizers: Sequence[Optimizer]) -> list[Tensor]:
        """Dense tensors that scale the gradients when scaled in place."""
        if len(optimizers) > 1:
            held = self._learner.parameters.held(optimizers)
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

    def _global(self, loss: Tensor) -> Tensor:
        """Gradients are already shared, but a loss can be non-finite with finite gradients."""
        if self._ranks.count > 1:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) / self._ranks.count
            dist.all_reduce(loss)
        return loss

    def _norm(self, gradients: list[Tensor], loss: Tensor) -> Tensor:
        if not gradients:
            return torch.zeros_like(loss)
        if self._learner.sharded:
            return whole(nn.utils.get_total_norm(gradients))
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _step(optimizer: Any) -> None:
    """torch wraps `step` for hooks and the profiler, at a tenth of a tiny model's time. Go round it when none is on."""
    step = type(optimizer).step
    is_watched = (
        type(optimizer) not in (SGD, Adam, AdamW)
        or "step" in vars(optimizer)  # a scheduler's own wrapper
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()
    )
    if is_watched or step.__code__ is not _WRAPPER_CODE:
        optimizer.step()
    else:
        step.__wrapped__(optimizer)


def _step_unless(optimizer: Any, skip: Tensor) -> None:
    """The protocol by which GradScaler has a fused optimizer skip its update."""
    optimizer.grad_scale, optimizer.found_inf = None, skip.float()
    try:
        _step(optimizer)
    finally:
        del optimizer.grad_scale, optimizer.found_inf
