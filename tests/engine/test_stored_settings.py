"""A run's settings are its stored config. A later launch changes only what it sets, and only where that is safe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import pytest
import yaml
from annotated_types import Ge, Interval, Len

import engines
from engines import Engine, Task, UserError, load_config
from engines.commands import export
from tests.support import toy
from tests.support.processes import saved_steps

FIRST = {
    "task_class": "tests.support.toy.ToyTask",
    "task": {"width": 8, "eval_size": 5},
    "train": {"max_steps": 4, "batch_size": 4},
    "optimizer": {"lr": 0.02, "lr_by_name": {"body": 0.01}},
    "checkpoint": {"keep": 1, "every_steps": 1},
    "log": {"trackers": []},
}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write()


def write(**sections):
    Path("mine.yaml").write_text(yaml.safe_dump(FIRST | sections))


def engine(mode="train", *overrides, **options):
    return Engine("mine.yaml", mode, overrides=overrides, run_dir="run", **options)


def test_leaving_a_key_out_changes_nothing():
    trained = engine("train", "checkpoint.keep=9", "task.dropout=0.5").train()
    write(task={}, optimizer={})
    assert engine().train() == trained and saved_steps("run") == [1, 2, 3, 4]
    used = engine("eval")
    assert (used.config.task.width, used.config.task.dropout, used.config.optimizer.lr) == (8, 0.5, 0.02)
    assert used.eval()["val"]["loss"] == trained.metrics["val/loss"]


def test_an_override_holds_until_the_file_says_something_new():
    assert engine("train", "train.max_steps=6", "optimizer.lr=0.5").train().step == engine().train().step == 6
    write(optimizer={"lr": 0.3})
    assert engine().config.optimizer.lr == 0.3


def test_a_short_trial_goes_on_to_the_length_that_the_file_gives():
    assert engine("train", "train.max_steps=2").train().step == engine("eval").config.train.max_steps == 2
    assert engine().train().step == 4


@pytest.mark.parametrize(
    ("edit", "listed"),
    [
        ({"task": {"dropout": 0.9}}, "task.dropout: 0.2 -> 0.9"),
        ({"optimizer": {"lr_by_name": {"head": 0.01}}}, "optimizer.lr_by_name.body: 0.01 -> null"),
    ],
)
def test_an_edited_file_is_refused_in_every_mode(edit, listed):
    engine().train()
    write(**edit)
    for use in (
        lambda: engine().train(),
        lambda: engine("eval"),
        lambda: engine("infer"),
        lambda: engines.load("run", config="mine.yaml"),
        lambda: export.main(["--run_dir", "run", "--config", "mine.yaml", "--output_dir", "shared"]),
    ):
        with pytest.raises(UserError, match=listed):
            use()
    assert engine("eval", accept_changes=True).eval()["val"]["num_samples"] == 5


def test_where_the_data_lies_and_what_to_score_may_change():
    engine().train()
    write(eval={"max_samples": 2, "sets": ["val"]}, task={"root": "moved"})
    assert engine("eval", "precision=bf16").eval()["val"]["num_samples"] == 2


def test_an_earlier_checkpoint_keeps_its_own_settings_after_the_run_has_changed():
    first = engine("train", "checkpoint.keep=9").train().checkpoint
    write(train={"max_steps": 6, "batch_size": 4}, task={"dropout": 0.4, "root": "moved"})
    engine(accept_changes=True).train()
    config = engine("eval", checkpoint=first).config
    assert (config.train.max_steps, config.task.dropout, config.task.root) == (4, 0.2, "moved")


def test_a_task_object_sets_its_settings_only_if_it_was_given_some():
    engine().train()
    assert engines.load("run", task=toy.ToyTask()).config.task.width == 8
    with pytest.raises(UserError, match=r"task.width: 8 -> 16"):
        engines.load("run", task=toy.ToyTask(toy.ToySettings(eval_size=5)))


def test_the_launchers_precision_is_honoured_or_refused(monkeypatch):
    engine().train()
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert engine("eval").config.precision == "bf16"
    with pytest.raises(UserError, match='precision: "no" -> "bf16"'):
        engine().train()
    with pytest.raises(UserError, match="--mixed_precision bf16"):
        engine("eval", "precision=fp16")


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("lidar/smoke", ["task.tta=true"], "It is now task.inference.tta"),
        ({"base": "volume/smoke", "task": {"predict": {"overlap": 0}}}, [], "It is now task.inference"),
        ("image/segment_demo", [], "now segmentation/demo"),
        ({"task_class": "funcs.image.segment_task.SegmentTask"}, [], "now funcs.segmentation.task.SegmentTask"),
    ],
)
def test_an_old_name_is_refused_with_its_new_one(source, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(source, overrides)


@dataclass
class Inner:
    share: Annotated[float, Interval(gt=0, le=1)] | None = None


@dataclass
class Bounded:
    sizes: Annotated[list[Annotated[int, Ge(1)]], Len(1, 2)] = field(default_factory=lambda: [1])
    weights: dict[str, Annotated[float, Ge(0)]] = field(default_factory=dict)
    inner: Inner | None = field(default_factory=Inner)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sizes=[3,0]", r"task.sizes\[1\] is 0; it must be at least 1"),
        ("sizes=[]", "task.sizes is .* of length 1 or more and of length 2 or less"),
        ("weights.a=.inf", "task.weights.a is inf; it must be finite"),
        ("inner.share=0", "task.inner.share is 0.0; it must be above 0 and at most 1"),
    ],
)
def test_bounds_on_fields(override, message):
    assert load_config({}, ["task.inner.share=1", "task.sizes=[1,1]"], Task(Bounded())).task.inner.share == 1
    with pytest.raises(UserError, match=message):
        load_config({}, [f"task.{override}"], Task(Bounded()))
