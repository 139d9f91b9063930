"""A run folder that is live, long, oddly named or on Windows."""

import json
import os
import pydoc
import random
import shutil

import pytest
from PIL import Image

import engines
from engines import Engine, UserError
from engines.config import CheckpointConfig
from engines.files import remove
from engines.runtime.run_log import log
from engines.runtime.storage import read_json_lines
from engines.saving.checkpoints import Checkpoint, by_step
from engines.saving.run_folder import RunFolder
from engines.saving.scoreboard import Scoreboard, read_results, scalars
from tests.support import toy


@pytest.fixture
def copy(reference, tmp_path):
    return shutil.copytree(reference(), tmp_path / "run")


@pytest.mark.parametrize(
    "moment",
    [
        "engines.saving.checkpoints._read_manifest",
        "engines.saving.checkpoints.file_digest",
        "engines.engine.config_to_use",
        "engines.engine.Ranks",
        "engines.saving.checkpoints.Checkpoint.read",
    ],
)
def test_a_checkpoint_that_is_pruned_while_it_is_read(copy, monkeypatch, command, moment):
    original, newest = pydoc.locate(moment), copy / "ckpts/epoch_3_step_12"

    def after_pruning(*arguments, **keywords):
        remove(newest)
        return original(*arguments, **keywords)

    monkeypatch.setattr(moment, after_pruning)
    printed = command(*toy.use("eval", copy, "--checkpoint", "latest"))
    assert "epoch_3_step_10" in printed and "damaged" not in printed


def test_checkpoints_that_never_last_get_one_message(copy, monkeypatch):
    read = Checkpoint.read

    def replace_with_a_newer_one(checkpoint, task_class):
        checkpoint.folder.rename(copy / f"ckpts/epoch_9_step_{max(by_step(copy / 'ckpts')) + 1}")
        return read(checkpoint, task_class)

    monkeypatch.setattr("engines.saving.checkpoints.Checkpoint.read", replace_with_a_newer_one)
    for use in (lambda: Engine(toy.CONFIG, "eval", run_dir=copy).eval(), lambda: engines.load(copy, config=toy.CONFIG)):
        with pytest.raises(UserError, match=r"checkpoint\.keep"):
            use()


def test_a_start_parses_no_past_evaluation_that_has_a_copy_of_its_scores(copy, monkeypatch):
    config, parsed = CheckpointConfig(best_metric="val/accuracy"), []
    truth = {step: scalars(read_results(folder)) for step, folder in by_step(copy / "eval_history").items()}
    monkeypatch.setattr(
        "engines.saving.scoreboard.read_results", lambda path: parsed.append(path) or read_results(path)
    )
    assert Scoreboard(copy, config).scores == truth and not parsed
    for path in copy.glob("eval_history/*/.scores.json"):
        path.unlink()
    remove(copy / "ckpts/epoch_1_step_6")
    engines.load(copy, config=toy.CONFIG)
    assert [path.name for path in parsed] == ["epoch_3_step_12"]
    assert Scoreboard(copy, config).scores == truth


@pytest.mark.parametrize("seed", range(20))
def test_rewinding_keeps_exactly_the_earlier_lines(tmp_path, seed):
    rng = random.Random(seed)
    lines = [{"step": step, "pad": "x" * rng.choice([0, 50, 40_000, 70_000])} for step in range(1, rng.randint(1, 9))]
    text = "\n".join(map(json.dumps, lines)) + rng.choice(["", "\n", '\n{"step": 99, "lo', "\n\0\0"])
    (tmp_path / "logs").mkdir()
    (tmp_path / "metrics.jsonl").write_text(text)
    folder, step = RunFolder(tmp_path), rng.randint(0, len(lines))
    folder.rewind(step, "")
    assert (tmp_path / "metrics.jsonl").read_text() == "".join(f"{json.dumps(line)}\n" for line in lines[:step])
    folder.add_metrics(step, {"more": 1})
    last = lines[step - 1] if step else {"step": 0}
    assert read_json_lines(tmp_path / "metrics.jsonl") == [*lines[: max(step - 1, 0)], last | {"more": 1}]


def test_names_that_are_not_utf_8(tmp_path, command, caplog, monkeypatch):
    # pytest-xdist crashes when it sends a captured log that holds such a name.
    monkeypatch.setattr(log, "handlers", [one for one in log.handlers if not isinstance(one, type(caplog.handler))])
    name = os.fsdecode(b"caf\xe9")
    root, run_dir = tmp_path / name / "data", tmp_path / "run"
    for folder, colour in [(name, "red"), ("plain", "blue")]:
        (root / folder).mkdir(parents=True)
        for number in range(4):
            Image.new("RGB", (9, 9 + number), colour).save(root / folder / f"{name}{number}.png")
    train = ("--mode", "train", "--config", "image/smoke", "--run_dir", run_dir, f"task.root={root}")
    for arguments in (["--run_dir", root], [f"name={name}"]):
        assert "not UTF-8" in command(*train, *arguments, code=2)
    for steps in (1, 2):
        command(*train, f"train.max_steps={steps}")
    command("--mode", "eval", "--run_dir", run_dir)
    command("export", "--run_dir", run_dir, "--output_dir", tmp_path / "model")
    command("--mode", "infer", "--run_dir", run_dir, "--input_dir", root / name)
    assert "4 reused" in command("--mode", "infer", "--run_dir", run_dir, "--input_dir", root / name)
    lines = read_json_lines(run_dir / "infer" / name / "predictions.jsonl")
    assert all((root / name / line["input"]).is_file() for line in lines) and len(lines) == 4
