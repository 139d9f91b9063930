"""Which streams each objective reads and which optimizers it steps, checked before training."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from engines.errors import UserError, did_you_mean
from engines.feeding.feeds import Feeds
from engines.objective import Logged, Objective, Step, Summed
from engines.runtime.batches import Loaded
from engines.runtime.run_log import log


class Route(NamedTuple):
    objective: Objective
    streams: tuple[str, ...]
    optimizers: tuple[str, ...]


def streams_of(objective: Objective, streams: Sequence[str]) -> tuple[str, ...]:
    return _named(objective, "stream", streams) or (streams[0],)


def micro_batches(objective: Objective, names: Sequence[str], loaded: Mapping[str, list[Loaded]]) -> list[Loaded]:
    """For an objective that lists its streams, their micro-batches side by side in dicts."""
    if objective.stream is None or isinstance(objective.stream, str):
        return loaded[names[0]]
    return [
        Loaded(items[0].request, {name: item.batch for name, item in zip(names, items, strict=True)})
        for items in zip(*(loaded[name] for name in names), strict=True)
    ]


def named_terms(losses: Any) -> Iterator[tuple[str, Any]]:
    return iter(losses.items() if isinstance(losses, Mapping) else [("loss", losses)])


def total_alone(objective: Objective, model: nn.Module, batch: Any, step: Step) -> Any:
    """The unweighted loss of one micro-batch taken by itself, for a rehearsal or a diagnosis."""
    losses = objective.loss(model, objective.encode(model, batch, step) if objective.encode else batch, step)
    terms = [term for _, term in named_terms(losses) if not isinstance(term, Logged)]
    return sum((term.total if isinstance(term, Summed) else term for term in terms), torch.zeros(()))


def routes(objectives: Sequence[Objective], streams: Sequence[str], optimizers: Collection[str]) -> list[Route]:
    if not objectives or len({objective.name for objective in objectives}) < len(objectives):
        raise UserError("The task's objectives() must return at least one objective, each with its own name.")
    claimed = {name for objective in objectives for name in _named(objective, "optimizer", optimizers)}
    default = tuple(name for place, name in enumerate(optimizers) if place == 0 or name not in claimed)
    found = []
    for objective in objectives:
        if objective.every < 1:
            raise UserError(f"Objective '{objective.name}' has every={objective.every}; set it to 1 or more.")
        found.append(
            Route(objective, streams_of(objective, streams), _named(objective, "optimizer", optimizers) or default)
        )
    for name in set(optimizers).difference(*(route.optimizers for route in found)):
        log.warning(f"No objective steps the optimizer '{name}'. To use it, name it in Objective(optimizer=[...]).")
    return found


def unpaired_streams(objectives: Sequence[Objective], feeds: Feeds) -> str | None:
    """What is wrong, if an objective reads streams whose micro-batches do not pair up."""
    for objective in objectives:
        names = streams_of(objective, list(feeds.readers))
        if not feeds.split_alike(names):
            sizes = {name: (each.batch_size, each.micro_batch_size) for name, each in feeds.batchings.items()}
            listed = ", ".join(f"'{name}' {sizes[name][0]} in micro-batches of {sizes[name][1]}" for name in names)
            return (
                f"Objective '{objective.name}' reads several streams, so every step must split them alike ({listed}). "
                "Give the first stream drop_last=True, and choose a train.micro_batch_size that gives a whole number "
                "of samples for each batch_share."
            )
    return None


def _named(objective: Objective, kind: str, known: Collection[str]) -> tuple[str, ...]:
    given = getattr(objective, kind)
    names = (given,) if isinstance(given, str) else tuple(given or ())
    for name in names:
        if name not in known:
            raise UserError(
                f"Objective '{objective.name}' names an unknown {kind} '{name}'. {did_you_mean(name, known)}"
            )
    return names
