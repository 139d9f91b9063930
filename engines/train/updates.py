"""One training step: for each objective, accumulate true gradients, guard against non-finite values, and update."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from engines.config import Config
from engines.errors import UserError, did_you_mean
from engines.feeding.plan import Slot, Timeline
from engines.objective import Objective, Step, Summed
from engines.runtime.batches import Loaded, to_device
from engines.runtime.ranks import Ranks
from engines.runtime.seeding import derive_seed, seed_all
from engines.runtime.sharding import whole
from engines.train.buffers import Buffers
from engines.train.learner import Learner
from engines.train.schedules import build_schedule


@dataclass(slots=True)
class Update:
    """What one objective did in one step, on this rank. Values stay on the device until they are logged."""

    step: int  # counts from 1
    objective: str
    stream: str
    terms: list[tuple[Slot, str, Tensor]] = field(default_factory=list)  # this rank's part of each global term
    gradient_norm: Any = None
    faulty: bool | Tensor = False  # skipped for a non-finite value; the same on every rank


class Updater:
    def __init__(
        self,
        learner: Learner,
        objectives: Sequence[Objective],
        streams: Sequence[str],
        timeline: Timeline,
        config: Config,
        ranks: Ranks,
    ) -> None:
        _check(objectives, streams, learner.optimizers)
        self._learner, self._timeline, self._config, self._ranks = learner, timeline, config, ranks
        self._objectives, self._first_stream = objectives, streams[0]
        self._first_optimizer = next(iter(learner.optimizers))
        self._schedule = build_schedule(config.schedule, timeline)
        self._buffers = Buffers(learner.model)
        self._parameters = [parameter for parameter in learner.model.parameters() if parameter.requires_grad]
        # On a GPU, looking at a value stalls the host. Fused optimizers can skip an update on the device instead.
        self.decide_on_device = (
            ranks.device.type != "cpu"
            and learner.scaler is None
            and not learner.sharded
            and all(getattr(opt, "_step_supports_amp_scaling", False) for opt in learner.optimizers.values())
        )

    def step(
        self,
        number: int,
        loaded: Mapping[str, list[Loaded]],
        before_update: Callable[[Objective, str, list[tuple[Loaded, Step]]], None] | None = None,
    ) -> list[Update]:
        """Run step `number` (the count of steps before it) on this rank's micro-batches."""
        learner, timeline = self._learner, self._timeline
        learner.scale_rates(self._schedule(number))
        epoch = number // timeline.steps_per_epoch
        work = {
            stream: [
                (item, Step(number, epoch, timeline.total_steps, {}))
                for item in items
                if item.request.stop > item.request.start
            ]
            for stream, items in loaded.items()
        }
        updates = []
        for objective in self._objectives:
            if number % objective.every == 0:
                update = Update(number + 1, objective.name, objective.stream or self._first_stream)
                if before_update:
                    before_update(objective, update.stream, work[update.stream])
                clean_buffers = self._buffers.snapshot()
                loss = self._accumulate(objective, work[update.stream], update)
                self._apply(objective, loss, clean_buffers, update)
                updates.append(update)
        if self._ranks.count > 1:
            self._buffers.take_from_main()
        if learner.average:
            learner.average.update(number + 1)
        return updates

    def _accumulate(self, objective: Objective, work: list[tuple[Loaded, Step]], update: Update) -> Tensor:
        for parameter in self._parameters:
            parameter.grad = None
        counts = self._global_counts(objective, [item for item, _ in work]) if objective.counts else {}
        total = None
        for position, (item, step) in enumerate(work, start=1):
            before_padding = None if item.request.share else self._buffers.snapshot()
            weighted_loss = partial(self._weighted_loss, objective, item, step, counts, update)
            if position < len(work):
                with self._learner.accumulating():
                    loss = self._forward_backward(weighted_loss)
            else:
                loss = self._forward_backward(weighted_loss)
            total = loss if total is None else total + loss
            if before_padding is not None:
                self._buffers.restore(before_padding)
        assert total is not None  # padding gives every rank at least one forward
        return total

    def _forward_backward(self, weighted_loss: Any) -> Tensor:
        loss = self._learner.wrapped(weighted_loss)
        scaler = self._learner.scaler
        (scaler.scale(loss) if scaler else loss).backward()
        return loss.detach()

    def _global_counts(self, objective: Objective, items: list[Loaded]) -> dict[str, float]:
        assert objective.counts is not None
        counts: dict[str, float] = {}
        for item in items:
            for name, count in objective.counts(item.batch).items():
                counts[name] = counts.get(name, 0) + (float(count) if item.request.share else 0)
        names = sorted(counts)
        return dict(zip(names, self._ranks.sum([counts[name] for name in names]), strict=True))

    def _weighted_loss(
        self, objective: Objective, item: Loaded, step: Step, counts: dict[str, float], update: Update, model: nn.Module
    ) -> Tensor:
        """This micro-batch's part of the global loss, times the rank count that the gradient exchange divides by."""
        slot, device = item.request, self._ranks.device
        seed_all(derive_seed(self._config.seed, "forward", step.number, objective.name, slot.number), device)
        losses = objective.loss(model, to_device(item.batch, device), step)
        total = None
        for name, term in losses.items() if isinstance(losses, Mapping) else [("loss", losses)]:
            if isinstance(term, Summed):
                if term.per not in counts:
                    raise UserError(f"The loss term '{name}' is summed per '{term.per}', which counts() does not give.")
                value, weight = term.total, bool(slot.share) / max(counts[term.per], 1)
            else:
                value, weight = term, slot.share
            if not isinstance(value, Tensor) or value.ndim:
                raise UserError(f"The loss term '{name}' must be a scalar tensor: reduce it with .mean() or .sum().")
            value = value if weight == 1 else value.float() * weight
            total = value if total is None else total + value
            if slot.share:
                update.terms.append((slot, name, value.detach()))
        if total is None or not total.requires_grad:  # nothing to learn here, but other ranks await this backward
            nothing = self._parameters[0].flatten()[:0].sum()
            total = nothing if total is None else total + nothing
        return total if self._ranks.count == 1 else total * self._ranks.count

    def _apply(self, objective: Objective, loss: Tensor, clean_buffers: list[Tensor], update: Update) -> None:
        optimizer = self._learner.optimizers[objective.optimizer or self._first_optimizer]
        scaler = self._learner.scaler
        if scaler:
            scaler.unscale_(optimizer)
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        update.gradient_norm = norm = self._norm(gradients, loss)
        if self._ranks.count > 1:  # gradients are already shared, but a loss can be non-finite with finite gradients
            loss = loss.float().clone()
            dist.all_reduce(loss)
        clip_norm = objective.clip_norm or self._config.train.clip_norm

        if self.decide_on_device:
            update.faulty = faulty = ~(norm + loss).isfinite()
            if clip_norm and gradients:
                torch._foreach_mul_(gradients, (clip_norm / (norm + 1e-6)).clamp(max=1))
            _step_unless(optimizer, faulty)
            self._buffers.restore(clean_buffers, where=faulty)
            return

        loss_is_finite, norm_value = math.isfinite(loss.item()), norm.item()
        if loss_is_finite and math.isfinite(norm_value):
            if clip_norm and norm_value > clip_norm:
                torch._foreach_mul_(gradients, clip_norm / (norm_value + 1e-6))
            optimizer.step()
            if scaler:
                scaler.update()
            return
        self._buffers.restore(clean_buffers)
        # An fp16 overflow is the scaler finding its range, until it has no range left to give up.
        update.faulty = not (scaler and loss_is_finite and scaler.get_scale() > 1)
        if scaler:
            scaler.update(scaler.get_scale() * (1 if update.faulty else scaler.get_backoff_factor()))

    def _norm(self, gradients: list[Tensor], loss: Tensor) -> Tensor:
        if not gradients:
            return torch.zeros_like(loss)
        if self._learner.sharded:
            return whole(nn.utils.get_total_norm(gradients))
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))


def _step_unless(optimizer: Any, skip: Tensor) -> None:
    """The protocol by which GradScaler has a fused optimizer skip its update."""
    optimizer.grad_scale, optimizer.found_inf = None, skip.float()
    try:
        optimizer.step()
    finally:
        del optimizer.grad_scale, optimizer.found_inf


def _check(objectives: Sequence[Objective], streams: Sequence[str], optimizers: Mapping[str, Optimizer]) -> None:
    if not objectives or len({objective.name for objective in objectives}) < len(objectives):
        raise UserError("The task's objectives() must return at least one objective, each with its own name.")
    for objective in objectives:
        if objective.every < 1:
            raise UserError(f"Objective '{objective.name}' has every={objective.every}; set it to 1 or more.")
        for kind, name, known in [
            ("stream", objective.stream, streams),
            ("optimizer", objective.optimizer, optimizers),
        ]:
            if name is not None and name not in known:
                raise UserError(
                    f"Objective '{objective.name}' names an unknown {kind} '{name}'. {did_you_mean(name, known)}"
                )
