"""One run in MLflow's local store and in offline Weights & Biases, however often training resumes."""

import json
import resource
import shutil
import threading
from functools import partial
from importlib.util import find_spec

import pytest
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker

from engines.main import main
from engines.runtime.run_log import log
from engines.runtime.storage import read_json_lines
from tests.support import toy, tracked
from tests.support.processes import Job, called_apart, die_in_step, run


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


@pytest.fixture
def offline(tmp_path):
    wandb = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    wandb |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DISABLE_GIT": "true"}
    mlflow = {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    return wandb | mlflow | {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


def training(tmp_path, tracker, *overrides):
    task = "task_class=tests.support.tracked.TrackedTask"
    return toy.train(tmp_path / "run", task, f"log.trackers=[{tracker}]", "eval.sets=[val]", *overrides)


def losses(tmp_path):
    return {line["step"]: line["loss"] for line in read_json_lines(tmp_path / "run/metrics.jsonl")}


@needs("mlflow")
def test_mlflow_has_one_run_through_a_kill_and_a_changed_setting(tmp_path, offline):
    Job(*training(tmp_path, "mlflow", "train.epochs=2"), env=offline, before=partial(die_in_step, 4)).wait()
    output = run(*training(tmp_path, "mlflow", "train.epochs=3"), env=offline).output
    (only,) = called_apart(tracked.mlflow_runs, env=offline)
    assert only["losses"] == losses(tmp_path) and list(only["losses"])[-1] == 9
    assert (only["params"]["train.epochs"], only["tags"]["train.epochs"]) == ("2", "3")
    assert "loss.labels" in only["metrics"] and "missing values" not in output
    assert only["metrics"]["val/mAP_0.5 _all_"] == 0.25 and "val/accuracy" in only["metrics"]
    assert sum("iou_" in name for name in only["metrics"]) == 40 and output.count("val/iou_*") == 1
    assert sum("iou_" in name for name in read_json_lines(tmp_path / "run/metrics.jsonl")[-1]) == tracked.CLASSES

    shutil.rmtree(tmp_path / "store")
    assert "a new one is opened" in run(*training(tmp_path, "mlflow", "train.epochs=4"), env=offline).output
    assert json.loads((tmp_path / "run/logs/tracker_runs.json").read_text())["mlflow"] != only["id"]


@needs("wandb")
def test_wandb_keeps_its_id_and_gets_an_evaluation_that_was_made_again(tmp_path, offline):
    command = training(tmp_path, "wandb", "train.epochs=3")
    run(*command, env=offline | {"TOY_FAULT": "term_in_eval:6"}, code=143)
    run(*command, env=offline)
    files = sorted(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    kept = json.loads((tmp_path / "run/logs/tracker_runs.json").read_text())["wandb"]
    assert {file.name for file in files} == {f"run-{kept}.wandb"}
    rows = [row for file in files for row in tracked.wandb_history(file)]
    assert {row["step"]: row["loss"] for row in rows if "loss" in row} == losses(tmp_path)
    assert [row["step"] for row in rows if "val/accuracy" in row] == [6, 9]


@needs("mlflow")
def test_a_tracker_that_cannot_start_is_named(tmp_path, offline):
    output = run(*training(tmp_path, "mlflow"), env=offline | {"MLFLOW_TRACKING_URI": "nowhere://x"}, code=2).output
    assert "log.trackers: cannot start mlflow" in output and "Traceback" not in output


def test_a_tracker_that_fails_midway_does_not_stop_training(tmp_path, monkeypatch, caplog):
    def refuse(self, values, step):
        raise ConnectionError("the server is away")

    away = {"name": "away", "requires_logging_directory": False, "tracker": None, "log": refuse}
    away |= dict.fromkeys(["__init__", "store_init_configuration"], lambda *args: None)
    monkeypatch.setitem(LOGGER_TYPE_TO_CLASS, "away", type("Away", (GeneralTracker,), away))
    monkeypatch.setattr("engines.engine.check_trackers", lambda names: None)
    monkeypatch.setattr(log, "propagate", True)
    assert main(list(map(str, toy.train(tmp_path, "log.trackers=[away]", "train.max_steps=3")))) == 0
    assert "away is missing values (ConnectionError: the server is away)" in caplog.text


def test_a_failing_tensorboard_write_is_one_message(tmp_path):
    command = toy.train(tmp_path, "log.trackers=[tensorboard]", "log.histograms=true", "train.epochs=30")
    output = run(*command, before=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (30000, 30000)), code=1).output
    assert output.count("Cannot write to") == 1 and "/engines/" not in output  # TensorBoard's thread shows its own
    assert max(path.stat().st_size for path in tmp_path.glob("logs/*/events.out.*")) == 30000


def test_a_tracker_that_hangs_holds_up_no_step(tmp_path, monkeypatch, command):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr("engines.report.services._PATIENCE_SECONDS", 0.1)
    answer = threading.Event()
    monkeypatch.setattr("engines.report.services._WeightsAndBiases.send", lambda *_: answer.wait())
    printed = command(*toy.train(tmp_path, "log.trackers=[wandb]"))
    answer.set()
    assert "Finished (12 steps)" in printed and "wandb is missing values (its server does not answer)" in printed
