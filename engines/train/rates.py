"""Learning rates, from the config's schedule or from the task's own schedulers."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from engines.errors import UserError, did_you_mean
from engines.feeding.plan import Timeline
from engines.hooks import Run, Scheduled
from engines.task import Task
from engines.train.schedules import build_schedule


class Rates:
    """An optimizer with no scheduler of its own has each group's peak rate scaled by the config's schedule.

    A rate that the task writes into such a group holds, as in a plain loop, and the schedule carries on from it.
    """

    def __init__(self, task: Task, run: Run, timeline: Timeline) -> None:
        self._optimizers, self._timeline, self._config = run.optimizers, timeline, task.config
        self._own = [_as_scheduled(entry, run.optimizers) for entry in task.schedulers(run)]
        scheduled = [entry.scheduler.optimizer for entry in self._own]
        self._by_config = {name: each for name, each in run.optimizers.items() if each not in scheduled}
        for name, optimizer in self._by_config.items():
            _refuse_hidden_scheduler(task, name, optimizer)
        if any(_is_plateau(entry) and not self._metric(entry) for entry in self._own):
            raise UserError(
                "ReduceLROnPlateau needs a metric: return Scheduled(scheduler, metric='val/loss') from schedulers(), "
                "or set checkpoint.best_metric."
            )
        self._schedule = build_schedule(self._config.schedule, timeline) if self._by_config else None
        self._factor = 1.0
        self._peaks = {name: [_rate(group) for group in each.param_groups] for name, each in self._by_config.items()}
        self._written = {name: list(peaks) for name, peaks in self._peaks.items()}
        self._used: list[list[float]] = []
        self._edited: dict[str, dict[int, Any]] = {name: {} for name in self._by_config}  # peaks not from the config

    def follows_config(self, optimizer_name: str) -> bool:
        return optimizer_name in self._by_config

    def last_used(self) -> dict[str, float]:
        """The last step's rates. `lr` is the first group's; where there are several, each has its own key too."""
        rates = {
            f"lr/{name}/{group.get('name', place)}": rate
            for (name, optimizer), used in zip(self._optimizers.items(), self._used or self._current(), strict=True)
            for place, (group, rate) in enumerate(zip(optimizer.param_groups, used, strict=False))
        }
        return {"lr": next(iter(rates.values()))} | (rates if len(rates) > 1 else {})

    def _current(self) -> list[list[float]]:
        return [[_rate(group) for group in optimizer.param_groups] for optimizer in self._optimizers.values()]

    def begin_step(self, number: int) -> None:
        if self._schedule:
            self._adopt_edits()
            self._factor = self._schedule(number)
            self._write()

    def add_group(self, optimizer_name: str, group: dict[str, Any]) -> None:
        """Add a group whose `lr` is a peak rate, in the middle of a step."""
        self._adopt_edits()
        self._optimizers[optimizer_name].add_param_group(group)
        if optimizer_name in self._by_config:
            place = len(self._peaks[optimizer_name])
            self._set_peak(optimizer_name, place, self._optimizers[optimizer_name].param_groups[place]["lr"])
            self._write()

    def end_step(self, finished_steps: int) -> None:
        self._used = self._current()
        for entry in self._own:
            if entry.every == "step" or (entry.every == "epoch" and self._timeline.is_due(finished_steps, None, 1)):
                entry.scheduler.step()

    def end_evaluation(self, scores: Mapping[str, float | None]) -> None:
        for entry in self._own:
            if _is_plateau(entry):
                metric = self._metric(entry) or ""
                metric = next((name for name in scores if metric in (name, name.partition("/")[2])), metric)
                if metric not in scores:
                    raise UserError(f"ReduceLROnPlateau: there is no '{metric}'. {did_you_mean(metric, scores)}")
                entry.scheduler.step(float("nan") if scores[metric] is None else scores[metric])  # type: ignore[arg-type]
            elif entry.every == "evaluation":
                entry.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        self._adopt_edits()
        schedulers = [[type(entry.scheduler).__name__, entry.scheduler.state_dict()] for entry in self._own]
        return {"peaks": self._edited, "factor": self._factor, "schedulers": schedulers}

    def load_state_dict(self, state: Mapping[str, Any], with_schedulers: bool) -> None:
        """Once the optimizers have the groups that they had."""
        for name, optimizer in self._by_config.items():
            for place, peak in sorted(state["peaks"].get(name, {}).items()):
                if place < len(optimizer.param_groups) and place <= len(self._peaks[name]):
                    self._set_peak(name, place, peak)
        self._factor = state["factor"]
        self._write()
        kinds = [type(entry.scheduler).__name__ for entry in self._own]
        if with_schedulers and kinds == [kind for kind, _ in state["schedulers"]]:
            for entry, (_, saved) in zip(self._own, state["schedulers"], strict=True):
                entry.scheduler.load_state_dict(saved)

    def run_through(self, finished_steps: int) -> bool:
        """Step fresh schedulers up to here, since a stored one knows the old length of a run that has grown.

        False, with nothing done, where they depend on more than the step.
        """
        if not self._own or any(entry.every == "evaluation" for entry in self._own):
            return False
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about an optimizer that has not stepped
            for step in range(1, finished_steps + 1):
                self.end_step(step)
        return True

    def _metric(self, entry: Scheduled) -> str | None:
        return entry.metric or self._config.checkpoint.best_metric

    def _adopt_edits(self) -> None:
        for name, optimizer in self._by_config.items():
            written = self._written[name]
            for place, group in enumerate(optimizer.param_groups):
                if place >= len(written) or _rate(group) != written[place]:
                    self._set_peak(name, place, _rate(group) / (self._factor or 1))
                    written[place] = _rate(group)

    def _set_peak(self, name: str, place: int, peak: Any) -> None:
        self._peaks[name][place : place + 1] = [peak]
        self._written[name][place : place + 1] = [math.nan]  # equal to no rate
        self._edited[name][place] = peak

    def _write(self) -> None:
        for name, optimizer in self._by_config.items():
            self._written[name] = rates = [peak * self._factor for peak in self._peaks[name]]
            for group, rate in zip(optimizer.param_groups, rates, strict=False):
                if group.get("lr") is not None:
                    group["lr"] = rate


def _rate(group: Mapping[str, Any]) -> float:
    return float(group.get("lr") or 0)  # Adafactor may choose its own, and has None


def _is_plateau(entry: Scheduled) -> bool:
    return isinstance(entry.scheduler, ReduceLROnPlateau)


def _as_scheduled(entry: Any, optimizers: Mapping[str, Optimizer]) -> Scheduled:
    entry = entry if isinstance(entry, Scheduled) else Scheduled(entry)
    if not isinstance(entry.scheduler, LRScheduler) or entry.scheduler.optimizer not in optimizers.values():
        raise UserError(
            f"schedulers() returned a {type(entry.scheduler).__name__}. Return a list of torch.optim.lr_scheduler "
            "schedulers, each made for one of run.optimizers."
        )
    if entry.every not in ("step", "epoch", "evaluation"):
        raise UserError(f"Scheduled(every={entry.every!r}): choose step, epoch or evaluation.")
    return Scheduled(entry.scheduler, "evaluation", entry.metric) if _is_plateau(entry) else entry


def _refuse_hidden_scheduler(task: Task, name: str, optimizer: Optimizer) -> None:
    """Only its author knows when it should step, and its state would miss the checkpoints."""
    kept = any(isinstance(value, LRScheduler) and value.optimizer is optimizer for value in _attributes(task))
    if kept or hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        raise UserError(
            f"Optimizer '{name}' has a scheduler that the engine was not given. Return it from the task's "
            "schedulers(run), as [scheduler] to step after each step or as [Scheduled(scheduler, every='epoch')], "
            "and do not step it yourself."
        )


def _attributes(task: Task) -> Iterator[Any]:
    for value in vars(task).values():
        yield from value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
