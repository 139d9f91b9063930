"""Promises 5 and 7, and the life of a run folder."""

import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from engines import Engine, UserError
from engines.runtime.sharding import read_shards
from engines.runtime.storage import read_json_lines
from engines.saving import checkpoints, saver
from engines.saving.locating import find_checkpoint
from engines.saving.state_codec import pack, unpack
from tests.support import toy
from tests.support.processes import (
    Job,
    assert_same_weights,
    die_in_step,
    last_checkpoint,
    last_weights,
    run,
    saved_steps,
)


@pytest.fixture
def copy(reference, tmp_path):
    return Path(shutil.copytree(reference(), tmp_path / "moved run"))


def truncate(folder):
    os.truncate(folder / "optimizer.safetensors", 100)


def flip_bit(name, folder):
    content = bytearray((folder / name).read_bytes())
    content[content.index(b'"step": 1') + 8 if name == "manifest.json" else -1] ^= 2
    (folder / name).write_bytes(content)


def delete(name, folder):
    (folder / name).unlink()


@pytest.mark.parametrize(
    "damage",
    [truncate, *(partial(how, name) for how in (flip_bit, delete) for name in ("model.safetensors", "manifest.json"))],
)
def test_damaged_checkpoint_is_set_aside_and_the_previous_one_used(reference, copy, command, damage):
    damage(last_checkpoint(copy))
    printed = command(*toy.train(copy))
    assert "is damaged" in printed and "Resuming at step 10" in printed
    assert (copy / "ckpts/epoch_3_step_12.damaged/state.json").exists()
    assert_same_weights(copy, reference())


def test_no_sound_checkpoint_stops_every_launch(copy, command):
    for folder in (copy / "ckpts").iterdir():
        truncate(folder)
    for _ in range(2):
        assert "no sound checkpoint" in command(*toy.train(copy), code=2)
    command(*toy.train(copy, "--restart"))
    assert len(list(copy.parent.glob("moved run.*/ckpts/*"))) == 6


def test_a_run_that_lost_its_checkpoints_does_not_start_again_in_silence(copy, command):
    shutil.rmtree(copy / "ckpts")
    assert "had a checkpoint at step 12" in command(*toy.train(copy), code=2)
    assert len(read_json_lines(copy / "metrics.jsonl")) == 12


def test_a_users_own_config_is_not_overwritten(tmp_path, command):
    (tmp_path / "config.yaml").write_text("mine")
    assert "is not Stepkeel's" in command(*toy.train(tmp_path), code=2)


def test_eval_passes_over_a_damaged_checkpoint_and_refuses_a_named_one(copy, command):
    flip_bit("model.safetensors", last_checkpoint(copy))
    assert "epoch_3_step_10/model" in command(*toy.use("eval", copy, "--checkpoint", "latest"))
    assert "does not match its hash" in command(*toy.use("eval", copy, "--checkpoint", last_checkpoint(copy)), code=2)


def test_pruning_keeps_the_newest_the_best_and_the_damaged(copy, command):
    truncate(copy / "ckpts/epoch_0_step_2")
    command(*toy.train(copy, "checkpoint.keep=2", "checkpoint.best_metric=loss", "checkpoint.best_mode=max"))
    assert saved_steps(copy) == [6, 10, 12]  # the highest loss is the earliest
    assert (copy / "ckpts/epoch_0_step_2.damaged").is_dir()
    assert find_checkpoint(None, copy).manifest["step"] == 6
    assert find_checkpoint("latest", copy).manifest["step"] == 12


def die_before_publishing(step):
    publish = checkpoints.publish
    checkpoints.publish = lambda *a: os.killpg(0, signal.SIGKILL) if a[2]["step"] == step else publish(*a)


def test_kill_mid_save_leaves_the_previous_checkpoint_even_with_keep_1(reference, tmp_path):
    Job(*toy.train(tmp_path, "checkpoint.keep=1"), before=partial(die_before_publishing, 4)).expect(-signal.SIGKILL)
    assert saved_steps(tmp_path) == [2]
    run(*toy.train(tmp_path, "checkpoint.keep=1"))
    assert_same_weights(tmp_path, reference())
    assert not list(tmp_path.rglob("*.partial"))


def test_a_slow_save_holds_its_own_step_while_training_goes_on(reference, tmp_path, monkeypatch, command):
    write, logged_meanwhile = saver.write_tensors, []

    def slow_write(tensors, path):
        if path.match(".partial.epoch_0_step_2/model.safetensors"):
            deadline = time.monotonic() + 60
            while len(read_json_lines(tmp_path / "metrics.jsonl")) < 4 and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(0.1)
            logged_meanwhile.append(len(read_json_lines(tmp_path / "metrics.jsonl")))
        write(tensors, path)

    monkeypatch.setattr(saver, "write_tensors", slow_write)
    command(*toy.train(tmp_path))
    assert logged_meanwhile == [4]  # two steps further, and no more: the next save waits for this one
    name = "ckpts/epoch_0_step_2/model.safetensors"
    assert (tmp_path / name).read_bytes() == (reference() / name).read_bytes()


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def test_failed_save_stops_every_rank_and_harms_nothing(tmp_path):
    command = toy.train(tmp_path, "task.width=2000")
    Job(*command, before=partial(die_in_step, 4)).wait()
    job = run(*command, ranks=2, before=limit_file_size, code=1)
    assert job.output.count("Cannot write to") == 1 and "Traceback" not in job.output
    assert [path.name for path in (tmp_path / "ckpts").iterdir()] == ["epoch_0_step_2"]
    checkpoints.verify(last_checkpoint(tmp_path))


@pytest.fixture
def small_disk(tmp_path):
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], capture_output=True)
    if mounted.returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "-l", tmp_path], check=True)


def test_really_full_and_read_only_disks(small_disk):
    command = toy.train(small_disk, "task.width=2500", "log.trackers=[tensorboard]")
    job = run(*command, ranks=2, code=1)
    assert "Cannot write to" in job.output and "No space left" in job.output
    assert saved_steps(small_disk) and all(map(checkpoints.verify, checkpoints.by_step(small_disk / "ckpts").values()))
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    job = run(*command, ranks=2, code=1)
    assert "Read-only file system" in job.output and "Traceback" not in job.output


def test_finished_run_trains_nothing_until_it_is_lengthened(copy, command):
    assert "nothing to train" in command(*toy.train(copy))
    assert saved_steps(copy)[-1] == 12
    assert "grows from 12 to 15 steps" in command(*toy.train(copy, "train.max_steps=15"))
    assert last_checkpoint(copy).name == "epoch_4_step_15"


def test_early_stopping(tmp_path, command):
    overrides = (
        "checkpoint.best_metric=val/loss",
        "checkpoint.best_mode=max",
        "eval.patience=2",
        "eval.every_epochs=1",
    )  # as if higher were better
    assert "stopped early at step 9" in command(*toy.train(tmp_path, *overrides))
    assert "Raise eval.patience" in command(*toy.train(tmp_path, *overrides))


def test_cadences(tmp_path, command):
    overrides = ("checkpoint.every_steps=null", "checkpoint.every_epochs=null", "eval.every_steps=4")
    command(*toy.train(tmp_path / "a", *overrides, "eval.first_epoch=2", "train.max_steps=11"))
    assert saved_steps(tmp_path / "a") == list(checkpoints.by_step(tmp_path / "a/eval_history")) == [8, 11]
    command(*toy.train(tmp_path / "b", *overrides, "checkpoint.every_minutes=0", "train.max_steps=3"))
    assert saved_steps(tmp_path / "b") == [1, 2, 3]


def test_changed_settings_and_data_are_listed_and_refused(copy, command, monkeypatch):
    printed = command(*toy.train(copy, "optimizer.lr=0.5", "seed=4"), code=2)
    assert all(
        text in printed for text in ("optimizer.lr: 0.02 -> 0.5", "seed: 0 -> 4", "--accept_changes", "--restart")
    )
    with monkeypatch.context() as patch:
        patch.setattr(toy.Points, "__len__", lambda self: 24)
        assert "23 samples -> 24 samples" in command(*toy.train(copy), code=2)
    command(*toy.train(copy, "train.num_workers=1", "log.every_steps=7", "task.root=/elsewhere", "train.epochs=5"))
    command(*toy.train(copy, "optimizer.lr=0.5", "train.epochs=100", "train.max_minutes=0", "--accept_changes"))
    assert read_json_lines(copy / "metrics.jsonl")[-1]["lr"] > 0.4


def test_starting_from_weights_reports_what_does_not_fit(reference, tmp_path, command):
    weights = last_weights(reference())
    torch.save({"state_dict": {k.replace("side", "old"): v for k, v in weights.items()}}, tmp_path / "start.pt")
    arguments = toy.train(tmp_path / "run", f"train.init_from={tmp_path / 'start.pt'}", "optimizer.lr=0")
    assert "train.init_strict=false" in command(*arguments, code=2)
    printed = command(*arguments, "train.init_strict=false")
    assert "2 missing: side.weight, side.bias" in printed and "2 unexpected: old." in printed
    assert torch.equal(last_weights(tmp_path / "run")["head.weight"], weights["head.weight"])
    assert "no checkpoint folder" in command(*toy.train(tmp_path / "other", "train.init_from=/no/such.pt"), code=2)


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_runs_no_foreign_code(reference, tmp_path, command):
    torch.save({"head.weight": Bomb(tmp_path / "ran")}, tmp_path / "bad.pt")
    assert "plain tensors" in command(*toy.train(tmp_path / "run", f"train.init_from={tmp_path / 'bad.pt'}"), code=2)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Bomb(tmp_path / "ran")))
    with pytest.raises(UserError, match="not safe to load"):
        read_shards(tmp_path, lambda key: None)
    assert not (tmp_path / "ran").exists()
    for mode in ("eval", "train"):
        assert "neither built in nor registered" in command("--mode", mode, "--run_dir", reference(), code=2)
    assert {path.suffix for path in last_checkpoint(reference()).iterdir()} == {".json", ".yaml", ".safetensors"}


def test_newer_format_is_refused_not_set_aside(copy, monkeypatch):
    monkeypatch.setattr(checkpoints, "FORMAT_VERSION", 0)
    with pytest.raises(UserError, match="Upgrade Stepkeel"):
        Engine(toy.CONFIG, run_dir=copy).train()
    assert saved_steps(copy)[-1] == 12


def test_state_survives_the_codec():
    state = {"a": [1, 2.5, None, "x", (torch.arange(3), {7: np.eye(2)})], "dict": {"tensor": float("inf")}}
    tensors = {}
    back = unpack(json.loads(json.dumps(pack(state, tensors))), tensors)
    assert repr(back) == repr(state)
    with pytest.raises(UserError, match="state/a, a set"):
        pack({"a": set()}, {})
