import math

import pytest
import torch

from engines.config import ScheduleConfig
from engines.feeding.plan import Timeline
from engines.train.schedules import build_schedule

TIMELINE = Timeline(steps_per_epoch=10, total_steps=110)


@pytest.mark.parametrize(
    ("options", "at_35", "at_109"),
    [
        ({"name": "constant"}, 1, 1),
        ({"name": "linear"}, 0.75, 0.01),
        ({"name": "cosine"}, (1 + math.cos(math.pi / 4)) / 2, (1 + math.cos(0.99 * math.pi)) / 2),
        ({"name": "polynomial", "power": 2}, 0.75**2, 1e-4),
        ({"name": "multistep", "milestones": [3, 8], "gamma": 0.5}, 0.5, 0.25),
    ],
)
@pytest.mark.parametrize("warmup", [{"warmup_steps": 10}, {"warmup_epochs": 1}, {"warmup_fraction": 1 / 11}])
def test_worked_values(options, warmup, at_35, at_109):
    schedule = build_schedule(ScheduleConfig(**options, **warmup), TIMELINE)
    assert [schedule(step) for step in (109, 0, 5, 10, 35)] == pytest.approx([at_109, 0, 0.5, 1, at_35])


def test_floor():
    schedule = build_schedule(ScheduleConfig("linear", warmup_steps=10, min_factor=0.2), TIMELINE)
    assert [schedule(step) for step in (0, 10, 60)] == pytest.approx([0.2, 1, 0.6])


def test_one_cycle_matches_torch_stepped_in_order():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1, momentum=0.9)
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 110, pct_start=0.2, final_div_factor=100)
    ours = build_schedule(ScheduleConfig("one_cycle", warmup_fraction=0.2), TIMELINE)
    for step in range(109):
        assert ours(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize("name", ["cosine", "linear", "polynomial", "multistep", "one_cycle", "constant"])
@pytest.mark.parametrize("warmup", [0, 1, 2, 50])
def test_very_short_runs(name, warmup):
    for total in (1, 2, 3):
        schedule = build_schedule(ScheduleConfig(name, warmup_steps=warmup), Timeline(1, total))
        assert all(0 <= schedule(step) <= 1 for step in range(total))
