"""Learning-rate schedules as pure functions of the step: nothing to save, and the same on any process count."""

from bisect import bisect_right
from collections.abc import Callable

import torch
from torch.optim.lr_scheduler import OneCycleLR

from engines.config import ScheduleConfig
from engines.feeding.plan import Timeline

Schedule = Callable[[int], float]  # finished steps -> factor on each group's rate


def build_schedule(config: ScheduleConfig, timeline: Timeline) -> Schedule:
    total = timeline.total_steps
    warmup = round(
        config.warmup_steps + config.warmup_epochs * timeline.steps_per_epoch + config.warmup_fraction * total
    )
    if config.name == "one_cycle":
        shape = _one_cycle(config, warmup or round(0.3 * total), total)
    elif config.name == "multistep":
        rise = _from_transformers("constant_with_warmup", warmup, total)
        milestones = sorted(epoch * timeline.steps_per_epoch for epoch in config.milestones)

        def shape(step: int) -> float:
            return rise(step) * config.gamma ** bisect_right(milestones, step)
    elif config.name == "polynomial":
        shape = _from_transformers("polynomial", warmup, total, power=config.power, lr_end=0.0)
    else:
        shape = _from_transformers(config.name.replace("constant", "constant_with_warmup"), warmup, total)
    return lambda step: config.min_factor + (1 - config.min_factor) * shape(step)


def _unit_rate_optimizer() -> torch.optim.Optimizer:
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)


def _from_transformers(name: str, warmup: int, total: int, **options: float) -> Schedule:
    from transformers import get_scheduler

    return get_scheduler(name, _unit_rate_optimizer(), warmup, total, options).lr_lambdas[0]


def _one_cycle(config: ScheduleConfig, rise: int, total: int) -> Schedule:
    total = max(total, 3)  # OneCycleLR divides by zero unless both of its phases have a step
    scheduler = OneCycleLR(
        _unit_rate_optimizer(),
        max_lr=1.0,
        total_steps=total,
        pct_start=min(max(rise, 2), total - 1) / total,
        div_factor=config.start_divisor,
        final_div_factor=config.end_divisor,
        cycle_momentum=False,
    )
    scheduler._get_lr_called_within_step = True  # silences a warning about reading the rate

    def shape(step: int) -> float:
        scheduler.last_epoch = step
        return float(scheduler.get_lr()[0])

    return shape
