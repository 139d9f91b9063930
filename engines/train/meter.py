"""What happened since the last log point: losses, gradient norms, skipped updates, and where the time went."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from engines.errors import warn
from engines.runtime.ranks import Ranks
from engines.train.updates import Update

Key = TypeVar("Key")


def read_values(tensors: list[Any]) -> list[float]:
    """One transfer from the device for all of them."""
    on_device = [value.reshape(()) for value in tensors if isinstance(value, Tensor) and not value.is_cpu]
    fetched = iter(torch.stack(on_device).tolist() if on_device else ())
    return [
        value if not isinstance(value, Tensor) else value.item() if value.is_cpu else next(fetched) for value in tensors
    ]


def _sums(entries: list[tuple[Key, Any]]) -> dict[Key, float]:
    sums: dict[Key, float] = defaultdict(float)
    for (key, _), value in zip(entries, read_values([value for _, value in entries]), strict=True):
        sums[key] += value
    return sums


def means(entries: list[tuple[str, Any]]) -> dict[str, float]:
    """Of numbers and scalar tensors, by name."""
    counts, sums = Counter(name for name, _ in entries), _sums(entries)
    return {name: total / counts[name] for name, total in sums.items()}


class Meter:
    def __init__(self, name_objectives: bool) -> None:
        self._name_objectives = name_objectives
        self.updates: list[Update] = []
        self._with_gradient: set[tuple[str, str]] = set()  # (objective, term), at any time in this launch
        self.seconds = dict.fromkeys(("data", "compute", "saving", "evaluation"), 0.0)  # of this launch
        self._seconds_at_last_read = dict(self.seconds)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[activity] += time.perf_counter() - started

    def read(self, ranks: Ranks) -> dict[str, float]:
        """Collective. Means over the updates that were applied, each over its whole global batch."""
        applied = [update for update in self.updates if not update.faulty]
        self.updates = []
        own = _sums([((update.objective, name), value) for update in applied for _, name, value in update.terms])
        shown = _sums([((update.objective, name), value) for update in applied for name, value in update.logged])
        with_gradient = {(update.objective, name) for update in applied for name in update.differentiable}
        norms: dict[str, list[float]] = defaultdict(list)
        for update, norm in zip(applied, read_values([update.gradient_norm for update in applied]), strict=True):
            norms[update.objective].append(norm)

        values: dict[str, float] = defaultdict(float)
        reports = ranks.gather((own, shown, with_gradient))
        self._with_gradient.update(*(found for *_, found in reports))
        for terms, logged, _ in reports:
            for (objective, name), total in terms.items():
                mean = total / len(norms[objective])
                values["loss"] += mean
                if self._name_objectives or name != "loss":
                    values[self._key("loss", objective, name)] += mean
                if total and (objective, name) not in self._with_gradient:
                    warn(
                        f"The loss term '{name}' has no gradient: it adds to the logged loss, and trains nothing. If "
                        "it is a value to watch, return it as Logged(value)."
                    )
            for (objective, name), total in logged.items():
                values[self._key("logged", objective, name)] += total / len(norms[objective])
        for objective, found in norms.items():
            if finite := list(filter(math.isfinite, found)):  # an fp16 overflow is not a fault, nor a norm
                values[f"grad_norm/{objective}" if self._name_objectives else "grad_norm"] = sum(finite) / len(finite)
        return dict(values)

    def _key(self, kind: str, objective: str, name: str) -> str:
        return f"{kind}/{objective}/{name}" if self._name_objectives else f"{kind}/{name}"

    def read_seconds(self) -> dict[str, float]:
        spent = {
            f"seconds/{name}": round(total - self._seconds_at_last_read[name], 4)
            for name, total in self.seconds.items()
        }
        self._seconds_at_last_read = dict(self.seconds)
        return spent
