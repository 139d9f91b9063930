"""What happened since the last log point: losses, gradient norms, skipped updates, and where the time went."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from engines.runtime.ranks import Ranks
from engines.train.updates import Update


def read_values(tensors: list[Any]) -> list[float]:
    """One transfer from the device for all of them."""
    if tensors and isinstance(tensors[0], Tensor):
        return torch.stack(tensors).tolist()
    return tensors


class Meter:
    def __init__(self, name_objectives: bool) -> None:
        self._name_objectives = name_objectives
        self.updates: list[Update] = []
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
        terms = [(update.objective, name, value) for update in applied for _, name, value in update.terms]
        own: dict[tuple[str, str], float] = defaultdict(float)
        for (objective, name, _), value in zip(terms, read_values([value for *_, value in terms]), strict=True):
            own[objective, name] += value
        norms: dict[str, list[float]] = defaultdict(list)
        for update, norm in zip(applied, read_values([update.gradient_norm for update in applied]), strict=True):
            norms[update.objective].append(norm)

        values: dict[str, float] = defaultdict(float)
        for sums in ranks.gather(own):
            for (objective, name), total in sums.items():
                mean = total / len(norms[objective])
                values["loss"] += mean
                if self._name_objectives or name != "loss":
                    values[f"loss/{objective}/{name}" if self._name_objectives else f"loss/{name}"] += mean
        for objective, found in norms.items():
            if finite := list(filter(math.isfinite, found)):  # an fp16 overflow is not a fault, nor a norm
                values[f"grad_norm/{objective}" if self._name_objectives else "grad_norm"] = sum(finite) / len(finite)
        return dict(values)

    def read_seconds(self) -> dict[str, float]:
        spent = {
            f"seconds/{name}": round(total - self._seconds_at_last_read[name], 4)
            for name, total in self.seconds.items()
        }
        self._seconds_at_last_read = dict(self.seconds)
        return spent
