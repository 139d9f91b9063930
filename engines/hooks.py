"""What a Task's hooks are given, and how it hands over its own learning-rate schedulers."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


@dataclass
class Run:
    """A training run between two steps."""

    step: int  # finished so far
    steps_per_epoch: int
    total_steps: int
    optimizers: Mapping[str, Optimizer]
    is_main: bool  # hooks run on every rank; write files on this one
    epoch_ends: tuple[int, ...] = ()  # in steps; only where a batch sampler's epochs differ in length
    # What the hooks have asked for, until the engine collects it.
    logged: list[tuple[str, Tensor | float]] = field(default_factory=list)
    stop_reason: str | None = None

    @property
    def epoch(self) -> int:
        """Finished epochs."""
        return bisect_right(self.epoch_ends, self.step) if self.epoch_ends else self.step // self.steps_per_epoch

    def log(self, name: str, value: Tensor | float) -> None:
        """Record a number as `logged/<name>`: the main rank's mean since the last log point."""
        self.logged.append((name, value.detach().clone() if isinstance(value, Tensor) else value))

    def stop(self, reason: str) -> None:
        """End the run on every rank once the current step is done, saved and evaluated."""
        self.stop_reason = reason or "no reason given"


@dataclass(frozen=True)
class Scheduled:
    """A torch scheduler, and when the engine steps it.

    `ReduceLROnPlateau` steps after each evaluation, on `metric` ("set/metric"; unset: `checkpoint.best_metric`).
    """

    scheduler: LRScheduler
    every: Literal["step", "epoch", "evaluation"] = "step"
    metric: str | None = None
