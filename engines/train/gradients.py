"""One objective's gradient over a step's micro-batches: the whole global batch's, however it is split."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from engines.errors import UserError
from engines.feeding.plan import Slot
from engines.objective import Logged, Losses, Objective, Step, Summed
from engines.runtime.batches import Loaded, map_leaves, to_device
from engines.runtime.ranks import Ranks
from engines.runtime.seeding import derive_seed, seed_all
from engines.runtime.sharding import reshard
from engines.train import whole_batch
from engines.train.objectives import named_terms
from engines.train.prepared import Prepared

Work = list[tuple[Loaded, Step]]  # this rank's micro-batches


@dataclass(slots=True)
class Update:
    """What one objective did in one step, on this rank. Values stay on the device until they are logged."""

    step: int  # counts from 1
    objective: str
    streams: tuple[str, ...]
    terms: list[tuple[Slot, str, Tensor]] = field(default_factory=list)  # this rank's part of each global term
    gradient_norm: Any = None
    faulty: bool | Tensor = False  # skipped for a non-finite value; the same on every rank
    logged: list[tuple[str, Tensor]] = field(default_factory=list)  # as `terms`, but no part of the loss
    differentiable: set[str] = field(default_factory=set)  # the terms that had a gradient


class Gradients:
    def __init__(self, objective: Objective, prepared: Prepared, ranks: Ranks) -> None:
        self._objective, self._prepared, self._ranks = objective, prepared, ranks
        self._buffers, self._seed = prepared.buffers, prepared.task.config.seed
        self._counts: dict[str, float] = {}
        self._before_loss: list[Tensor] = []
        self._features: dict[int, whole_batch.Features] | None = None

    def accumulate(self, work: Work, update: Update) -> Tensor:
        """Collective. Leaves the gradients in the parameters, and returns the rank count times this rank's loss."""
        prepared, objective = self._prepared, self._objective
        prepared.parameters.clear_gradients()
        if objective.counts:
            self._counts = self._global_counts([item for item, _ in work])
        self._features = self._encode_ahead(work) if objective.encode and len(work) > 1 else None
        total = None
        for position, (item, step) in enumerate(work, start=1):
            before_padding = None if item.request.share else self._buffers.snapshot()
            with prepared.accumulating() if position < len(work) else nullcontext():
                loss = prepared.wrapped(partial(self._loss, item, step, update))
                prepared.backward(loss)
            total = loss.detach() if total is None else total + loss.detach()
            if before_padding is not None:
                self._buffers.restore(before_padding)
            elif objective.encode and any(later.request.share for later, _ in work[position:]):
                self._buffers.restore(self._before_loss)  # a queue of negatives takes the whole batch once
        self._features = None
        prepared.finish_gradients()
        assert total is not None  # padding gives every rank at least one forward
        return total

    def _loss(self, item: Loaded, step: Step, update: Update, model: nn.Module) -> Tensor:
        """This micro-batch's part of the global loss, times the rank count that the gradient exchange divides by."""
        objective, prepared = self._objective, self._prepared
        trained = prepared.sharded and [parameter.requires_grad for parameter in model.parameters()]
        batch = self._seeded_batch(item, step)
        if objective.encode:
            batch = self._whole_batch(objective.encode(model, batch, step), item.request, step)
        with prepared.modes.following_thaws() if prepared.modes.has_pretrained_parts else nullcontext():
            total = self._weighted_sum(objective.loss(model, batch, step), item.request, update)
        if prepared.sharded and trained != [parameter.requires_grad for parameter in model.parameters()]:
            raise UserError("A sharded model cannot thaw or freeze inside its loss. Do it in the task's before_step.")
        if self._ranks.count == 1:
            return total
        if not (prepared.sharded and total.requires_grad):  # other ranks await this backward, whatever it holds
            total = total + prepared.anchor()
        return total * self._ranks.count

    def _seeded_batch(self, item: Loaded, step: Step) -> Any:
        device = self._ranks.device
        seed_all(derive_seed(self._seed, "forward", step.number, self._objective.name, item.request.number), device)
        return to_device(item.batch, device)

    def _global_counts(self, items: list[Loaded]) -> dict[str, float]:
        assert self._objective.counts is not None
        counts: dict[str, float] = {}
        for item in items:
            for name, count in self._objective.counts(item.batch).items():
                counts[name] = counts.get(name, 0) + (float(count) if item.request.share else 0)
        names = sorted(counts)
        return dict(zip(names, self._ranks.sum([counts[name] for name in names]), strict=True))

    @torch.no_grad()
    def _encode_ahead(self, work: Work) -> dict[int, whole_batch.Features]:
        """The seeds are those of the forward that follows, so dropout falls the same way in both."""
        own, clean_buffers = {}, self._buffers.snapshot()
        for item, step in work:
            spare = Loaded(item.request, map_leaves(item.batch, copy.deepcopy))  # `encode` may augment in place
            encode = partial(_call, self._objective.encode, self._seeded_batch(spare, step), step)
            features, _ = tree_flatten(self._prepared.forward(encode))
            whole_batch.require_features(features, self._objective.name)
            if item.request.share:
                own[item.request.number] = features
        reshard(self._prepared.forward)
        self._buffers.restore(clean_buffers)
        return whole_batch.exchange(own, self._ranks)

    def _whole_batch(self, own_features: Any, slot: Slot, step: Step) -> Any:
        live, structure = tree_flatten(own_features)
        whole_batch.require_features(live, self._objective.name)
        everyone = self._features or whole_batch.exchange({slot.number: live} if slot.share else {}, self._ranks)
        self._before_loss = self._buffers.snapshot() if self._features else []
        seed_all(derive_seed(self._seed, "whole batch", step.number, self._objective.name), self._ranks.device)
        return tree_unflatten(whole_batch.joined(everyone, slot, live), structure)

    def _weighted_sum(self, losses: Losses, slot: Slot, update: Update) -> Tensor:
        total = None
        for name, term in named_terms(losses):
            if isinstance(term, Logged):
                if slot.share:
                    update.logged.append((name, self._weighted(name, term.value, slot).detach()))
                continue
            value = self._weighted(name, term, slot)
            total = value if total is None else total + value
            if slot.share:
                update.terms.append((slot, name, value.detach()))
            if value.requires_grad:
                update.differentiable.add(name)
        return torch.zeros((), device=self._ranks.device) if total is None else total

    def _weighted(self, name: str, term: Any, slot: Slot) -> Tensor:
        if isinstance(term, Summed):
            if self._objective.encode:
                raise UserError(f"The term '{name}' is over the whole batch already: return its mean, not a Summed.")
            if term.per not in self._counts:
                raise UserError(f"The loss term '{name}' is summed per '{term.per}', which counts() does not give.")
            value, weight = term.total, bool(slot.share) / max(self._counts[term.per], 1)
        else:
            value, weight = term, slot.share
        if not isinstance(value, Tensor) or value.ndim:
            raise UserError(f"The loss term '{name}' must be a scalar tensor: reduce it with .mean() or .sum().")
        return value if weight == 1 else value.float() * weight


def _call(func: Any, batch: Any, step: Step, model: nn.Module) -> Any:
    return func(model, batch, step)
