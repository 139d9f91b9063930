"""A task's keys under their old names."""

import dataclasses
from dataclasses import dataclass, field

import pytest
import yaml

from engines import Engine, Task, UserError, load_config
from engines.configuration.config_files import to_values
from tests.support import toy


@dataclass
class Inference:
    overlap: float = 0.5
    tile: int = 8
    colours: dict[str, int] = field(default_factory=dict)


@dataclass
class Settings:
    class_names: list[str] = field(default_factory=list)
    inference: Inference = field(default_factory=Inference)


class Renamed(Task):
    Settings = Settings
    renamed_keys = {
        "classes": "class_names",
        "predict": "inference",
        "predict.window": "inference.tile",
        "overlap": "inference.overlap",
    }


PATH = f"{__name__}.Renamed"
WANTED = Settings(["a"], Inference(0.25, 4, {"a.b": 1}))
OLD = {"classes": ["a"], "overlap": 0.25, "predict": {"window": 4, "colours": {"a.b": 1}}}


def test_files_and_overrides():
    assert load_config({"task_class": PATH, "task": OLD}).task == WANTED
    overrides = ["task.classes=[a]", "task.overlap=0.25", "task.predict.window=4", "task.predict.colours={a.b: 1}"]
    config = load_config({"task_class": PATH}, overrides)
    assert config.task == WANTED and config.overridden[:2] == ["task.class_names", "task.inference.colours"]
    assert set(to_values(config)["task"]) == {"class_names", "inference"}


@pytest.mark.parametrize("names", [("classes", "class_names"), ("class_names", "classes")])
def test_the_later_file_wins_by_either_name(tmp_path, names):
    (tmp_path / "base.yaml").write_text(yaml.dump({"task_class": PATH, "task": {names[0]: ["base"]}}))
    config = load_config({"base": str(tmp_path / "base.yaml"), "task": {names[1]: ["child"]}})
    assert config.task.class_names == ["child"]


def test_both_names_in_one_file_are_refused():
    with pytest.raises(UserError, match=r"Keep only task\.inference\.overlap"):
        load_config({"task_class": PATH, "task": {"overlap": 0.1, "inference": {"overlap": 0.2}}})


def test_python():
    settings = Settings(classes=["a"], overlap=0.25, predict=Inference(window=4, colours={"a.b": 1}))
    assert settings == WANTED and (settings.classes, settings.overlap, settings.predict.window) == (["a"], 0.25, 4)
    assert dataclasses.replace(settings, overlap=0.1).inference == Inference(0.1, 4, {"a.b": 1})
    settings.overlap = 0.75
    assert settings.inference.overlap == 0.75 and Settings().overlap == 0.5


def test_a_subclass_that_gives_an_old_name_a_default():
    @dataclass
    class Mine(Settings):
        overlap: float = 0.9

    class MyTask(Renamed):
        Settings = Mine

    assert MyTask().settings.inference.overlap == 0.9
    assert load_config({}, ["task.overlap=0.3"], MyTask()).task.inference.overlap == 0.3


def test_a_run_stored_under_the_old_name_resumes_and_evaluates(tmp_path, monkeypatch):
    Engine(toy.CONFIG, overrides=["task.width=5", "train.max_steps=1"], run_dir=tmp_path).train()
    fields = [(f.name.replace("width", "channels"), f.type, f.default) for f in dataclasses.fields(toy.ToySettings)]
    later = {"Settings": dataclasses.make_dataclass("Later", fields), "renamed_keys": {"width": "channels"}}
    monkeypatch.setattr(toy, "ToyTask", type("ToyTask", (toy.ToyTask,), later))
    assert Engine(toy.CONFIG, overrides=["task.channels=5", "train.max_steps=2"], run_dir=tmp_path).train().step == 2
    first = Engine(toy.CONFIG, "eval", checkpoint=tmp_path / "ckpts/epoch_0_step_1")
    assert first.config.task.channels == 5 and first.eval()["val"]["num_samples"] == 101
    with pytest.raises(UserError, match=r"task\.channels: 5 -> 6"):
        Engine(toy.CONFIG, overrides=["task.width=6", "train.max_steps=3"], run_dir=tmp_path).train()
