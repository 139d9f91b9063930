"""Learning rates: the config's schedules, which are pure functions of the step, and a task's own schedulers."""

import math
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from engines.config import ScheduleConfig, usual_mode
from engines.errors import UserError, did_you_mean, warn
from engines.feeding.plan import Timeline
from engines.hooks import Run, Scheduled
from engines.runtime.private_apis import has_scheduler
from engines.saving.scoreboard import full_name
from engines.task import Task

Schedule = Callable[[int], float]  # finished steps -> factor on each group's rate


def build_schedule(config: ScheduleConfig, timeline: Timeline) -> Schedule:
    """The shapes of transformers' schedules and of torch's OneCycleLR, to the bit."""
    total = timeline.total_steps
    warmup = round(
        config.warmup_steps + config.warmup_epochs * timeline.steps_per_epoch + config.warmup_fraction * total
    )
    # Each shape reads only its own keys, and here, so that setting another's is noticed.
    name, floor, rest = config.name, config.min_factor, max(total - warmup, 1)
    power = config.power if name == "polynomial" else 1
    gamma, epochs = (config.gamma, config.milestones) if name == "multistep" else (1.0, [])
    milestones = sorted(map(timeline.steps_in, epochs))
    divisors = (config.start_divisor, config.end_divisor) if name == "one_cycle" else None

    def shape(step: int) -> float:
        drop = gamma ** bisect_right(milestones, step)
        if divisors:
            return _one_cycle(*divisors, step, warmup or round(0.3 * total), max(total, 3))
        if step < warmup:
            return step / warmup * drop
        if name == "cosine":
            return 0.5 * (1 + math.cos(math.pi * ((step - warmup) / rest)))
        if name == "linear":
            return max(total - step, 0) / rest
        return max(1 - (step - warmup) / rest, 0) ** power if name == "polynomial" else drop

    return lambda step: floor + (1 - floor) * shape(step)


def _one_cycle(start_divisor: float, end_divisor: float, step: int, rise: int, total: int) -> float:
    """Smith and Topin, 2019. Each of its two phases has at least one step."""
    first, peak = 1 / start_divisor, min(max(rise, 2), total - 1) / total * total - 1
    start, end, progress = (
        (first, 1.0, step / peak) if step <= peak else (1.0, first / end_divisor, (step - peak) / (total - 1 - peak))
    )
    return end + (start - end) / 2 * (math.cos(math.pi * progress) + 1)


class Rates:
    """An optimizer with no scheduler of its own has each group's peak rate scaled by the config's schedule.

    A group that the task adds brings its peak rate. One whose rate the task writes keeps that, as in a plain loop.
    """

    def __init__(self, task: Task, run: Run, timeline: Timeline) -> None:
        self._optimizers, self._timeline, self._config = run.optimizers, timeline, task.config
        self._own = [_as_scheduled(entry, run.optimizers) for entry in task.schedulers(run)]
        scheduled = [entry.scheduler.optimizer for entry in self._own]
        self._by_config = {name: each for name, each in run.optimizers.items() if each not in scheduled}
        for name, optimizer in self._by_config.items():
            _refuse_hidden_scheduler(task, name, optimizer)
        for entry in filter(_is_plateau, self._own):
            self._check_plateau(entry)
        self._schedule = build_schedule(self._config.schedule, timeline) if self._by_config else None
        self._factor = 1.0
        self._peaks = {name: [_rate(group) for group in each.param_groups] for name, each in self._by_config.items()}
        self._written = {name: list(peaks) for name, peaks in self._peaks.items()}
        self._used: list[list[float]] = []
        self._added: dict[str, dict[int, float]] = {name: {} for name in self._by_config}  # peaks by place
        self._by_hand: dict[str, dict[int, float]] = {name: {} for name in self._by_config}  # rates by place
        self._left_by_schedulers = self._scheduled_rates()
        self._overruled = False  # whether the task has written over its own schedulers' rates

    def require_evaluations(self, has_any: bool) -> None:
        if not has_any and any(entry.every == "evaluation" for entry in self._own):
            raise UserError("A scheduler steps after evaluations, but there is none. Check eval_sets() and eval.sets.")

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
            self._note_edits()
            self._factor = self._schedule(number)
            self._write()

    def take_in_edits(self) -> None:
        """After the task may have added a group or written a rate, in the middle of a step."""
        self._note_edits()
        self._write()

    def end_step(self, finished_steps: int) -> None:
        self._used = self._current()
        if self._own:
            with self._scheduling():
                for entry in self._own:
                    if entry.every == "step" or (
                        entry.every == "epoch" and self._timeline.is_due(finished_steps, None, 1)
                    ):
                        entry.scheduler.step()

    def end_evaluation(self, scores: Mapping[str, float | None]) -> None:
        with self._scheduling():
            for entry in self._own:
                if _is_plateau(entry):
                    entry.scheduler.step(self._score(entry, scores))  # type: ignore[arg-type]
                elif entry.every == "evaluation":
                    entry.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        self._note_edits()
        with self._scheduling():
            schedulers = [[type(entry.scheduler).__name__, entry.scheduler.state_dict()] for entry in self._own]
        edits = {"added": self._added, "by_hand": self._by_hand, "overruled": self._overruled}
        return edits | {"factor": self._factor, "schedulers": schedulers}

    def load_state_dict(self, state: Mapping[str, Any], with_schedulers: bool) -> None:
        """Once the optimizers have the groups that they had."""
        for name, optimizer in self._by_config.items():
            self._by_hand[name] = dict(state["by_hand"].get(name, {}))
            for place in range(len(self._peaks[name]), len(optimizer.param_groups)):
                self._add_peak(name, state["added"].get(name, {}).get(place, _rate(optimizer.param_groups[place])))
        self._factor, self._overruled = state["factor"], state["overruled"]
        self._left_by_schedulers = self._scheduled_rates()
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

    def _score(self, entry: Scheduled, scores: Mapping[str, float | None]) -> float:
        metric = full_name(entry.metric or self._config.checkpoint.best_metric, scores)
        if metric not in scores:
            raise UserError(f"ReduceLROnPlateau: there is no '{metric}'. {did_you_mean(metric, scores)}")
        score = scores[metric]
        return math.nan if score is None else score

    def _check_plateau(self, entry: Scheduled) -> None:
        best, mode = self._config.checkpoint, entry.scheduler.mode  # type: ignore[attr-defined]
        if not entry.metric and not (best.best_metric and best.mode == mode):
            raise UserError(
                f"ReduceLROnPlateau needs a metric that suits its mode '{mode}': return Scheduled(scheduler, "
                "metric='val/loss') from schedulers(), or make the mode that of checkpoint.best_metric."
            )
        if (usual := usual_mode(entry.metric)) not in (None, mode):
            raise UserError(
                f"ReduceLROnPlateau has mode='{mode}', so it would lower the rate while '{entry.metric}' improves. "
                f"Give it mode='{usual}', or rename the metric."
            )

    def _scheduled_rates(self) -> list[float]:
        return [_rate(group) for entry in self._own for group in entry.scheduler.optimizer.param_groups]

    @contextmanager
    def _scheduling(self) -> Iterator[None]:
        self._overruled |= self._scheduled_rates() != self._left_by_schedulers
        yield
        self._left_by_schedulers = self._scheduled_rates()

    def _note_edits(self) -> None:
        for name, optimizer in self._by_config.items():
            written = self._written[name]
            for place, group in enumerate(optimizer.param_groups):
                if place >= len(written):
                    self._add_peak(name, _rate(group))
                    written.append(_rate(group))
                elif _rate(group) != written[place]:
                    self._by_hand[name][place] = written[place] = _rate(group)
                    if self._factor != 1 or self._config.schedule.name != "constant":
                        warn(
                            f"The task has set a rate of optimizer '{name}', so the schedule no longer applies to that "
                            "group. To set every rate yourself, use schedule.name=constant with no warm-up."
                        )

    def _add_peak(self, name: str, peak: float) -> None:
        self._added[name][len(self._peaks[name])] = peak
        self._peaks[name].append(peak)

    def _write(self) -> None:
        for name, optimizer in self._by_config.items():
            by_hand = self._by_hand[name]
            rates = [by_hand.get(place, peak * self._factor) for place, peak in enumerate(self._peaks[name])]
            self._written[name] = rates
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
    if kept or has_scheduler(optimizer):
        raise UserError(
            f"Optimizer '{name}' has a scheduler that the engine was not given. Return it from the task's "
            "schedulers(run), as [scheduler] to step after each step or as [Scheduled(scheduler, every='epoch')], "
            "and do not step it yourself."
        )


def _attributes(task: Task) -> Iterator[Any]:
    for value in vars(task).values():
        yield from value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
