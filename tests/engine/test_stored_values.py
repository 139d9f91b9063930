"""A run keeps its values when a built-in preset changes under it, and still sees what its user changes."""

import tarfile

import pytest
import yaml

import engines
from engines import Engine, UserError, load_config
from engines.configuration.config_files import differences, to_values
from tests.compatibility.test_released import RUNS
from tests.support import toy
from tests.support.processes import assert_same_weights

RELEASED = {
    "task_class": "tests.support.toy.ToyTask",
    "task": {"width": 8, "eval_size": 5, "augment": False},
    "train": {"max_steps": 4, "batch_size": 4},
    "optimizer": {"lr_by_name": {"body.0": 0.02}},
    "checkpoint": {"best_metric": "accuracy"},
    "log": {"trackers": []},
}
IMPROVED = RELEASED | {
    "task": {"width": 12, "eval_size": 6, "batch_norm": True},
    "train": {"max_steps": 6, "batch_size": 4, "ema_decay": 0.5},
    "optimizer": {"lr_by_name": {"head": 0.1}},
}
PAUSE = ["train.max_minutes=0"]  # after one step


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a config file. Those under `ours/` are the built-in presets."""
    for module in ("presets", "stored_values"):
        monkeypatch.setattr(f"engines.configuration.{module}.BUILT_IN_FOLDER", tmp_path / "ours")
    monkeypatch.chdir(tmp_path)

    def call(name, values):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(yaml.safe_dump(values))

    call("ours/toy/small.yaml", RELEASED)
    call("ours/toy/wide_eval.yaml", {"base": "toy/small", "task": {"eval_size": 9}})
    call("mine.yaml", {"base": "toy/small", "seed": 3})
    return call


def as_first_released(run_dir):
    """Without `origin`, and without a key that the improved preset sets."""
    values = yaml.safe_load((run_dir / "config.yaml").read_text())
    del values["origin"], values["task"]["batch_norm"]
    (run_dir / "config.yaml").write_text(yaml.safe_dump(values))


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("source", ["toy/small", "mine.yaml"])
def test_a_changed_preset_reaches_neither_resume_nor_eval(write, tmp_path, source, is_old):
    truth = Engine(source, run_dir="truth").train()
    Engine(source, overrides=PAUSE, run_dir="run").train()
    write("ours/toy/small.yaml", IMPROVED)
    if is_old:
        as_first_released(tmp_path / "run")
    assert Engine(source, overrides=PAUSE, run_dir="run").train().step == 2
    assert Engine(load_config(source), run_dir="run").train().step == 4
    assert_same_weights("run", "truth")
    assert Engine(source, "eval", run_dir="run").eval()["val"]["loss"] == truth.metrics["val/loss"]
    assert engines.load("run", config=source).config.task.width == 8
    for fresh in (Engine(source, run_dir="run", restart=True), Engine(source, run_dir="new")):
        assert fresh.config == load_config(source) and fresh.config.task.width == 12


def test_what_the_user_changes_still_counts(write, command):
    Engine("mine.yaml", overrides=[*PAUSE, "optimizer.lr=0.5"], run_dir="run").train()
    arguments = ("--mode", "train", "--config", "mine.yaml", "--run_dir", "run")
    assert "stored values hold" not in command(*arguments, *PAUSE, "optimizer.lr=0.5")
    write("ours/toy/small.yaml", IMPROVED)
    printed = command(*arguments, code=2)
    assert "optimizer.lr: 0.5 -> 0.001" in printed and "task.width: 8, not 12" in printed and "8 -> 12" not in printed
    for edited, change in [
        ({"base": "toy/small"}, "seed: 3 -> 0"),
        ({"base": "toy/small", "seed": 3, "task": {"width": 12}}, "task.width: 8 -> 12"),
        ({"base": "toy/wide_eval", "seed": 3}, "task.eval_size: 5 -> 9"),
    ]:
        write("mine.yaml", edited)
        assert change in command(*arguments, "optimizer.lr=0.5", code=2)


def test_another_preset_brings_only_its_differences(write):
    Engine("toy/small", overrides=PAUSE, run_dir="run").train()
    write("ours/toy/small.yaml", IMPROVED)
    assert Engine("toy/wide_eval", "eval", run_dir="run").eval()["val"]["num_samples"] == 9
    assert Engine("toy/small", "eval", overrides=["task.eval_size=6"], run_dir="run").eval()["val"]["num_samples"] == 6


def test_new_keys_do_not_reach_a_run_whose_preset_is_unknown(write, tmp_path):
    Engine("mine.yaml", overrides=PAUSE, run_dir="run").train()
    as_first_released(tmp_path / "run")
    write("ours/toy/small.yaml", IMPROVED)
    settings = Engine("toy/small", run_dir="run").config.task
    assert (settings.batch_norm, settings.width) == (False, 12)


def test_a_task_objects_settings_are_the_users(write):
    Engine("toy/small", task=toy.ToyTask(toy.ToySettings(dropout=0.4)), overrides=PAUSE, run_dir="run").train()
    with pytest.raises(UserError, match=r"task\.dropout: 0\.4 -> 0\.2"):
        Engine("toy/small", task=toy.ToyTask(), run_dir="run").train()


@pytest.mark.parametrize(("release", "preset"), RUNS, ids=[preset for _, preset in RUNS])
def test_todays_preset_gives_a_released_run_its_own_config(release, preset, tmp_path):
    with tarfile.open(release / f"{preset.replace('/', '_')}.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    own = Engine(run_dir=tmp_path).config
    named = Engine(preset, "eval", run_dir=tmp_path).config
    spelt_out = {"origin.preset", "precision", "infer.num_workers", "checkpoint.best_metric", "checkpoint.best_mode"}
    assert differences(to_values(own), to_values(named)).keys() <= spelt_out | {"overridden", "origin.edited"}
    assert named.checkpoint.mode == own.checkpoint.mode
