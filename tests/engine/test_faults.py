"""Promise 6: what happens on one rank has the same effect on all, and nothing hangs."""

import json
import os
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

from engines.feeding.ordering import Order
from engines.runtime.storage import read_json_lines
from engines.saving import checkpoints
from engines.saving.scoreboard import read_results
from engines.train.step import Updater
from tests.support import toy
from tests.support.processes import Job, assert_same_weights, last_weights, run, saved_steps, wait_until

STATEFUL = ("task.batch_norm=true", "train.micro_batch_size=5", "checkpoint.every_steps=1", "task.size=30")


def events(run_dir, kind):
    return [event for event in read_json_lines(run_dir / "logs/events.jsonl") if event["event"] == kind]


def decide_on_device():
    """Take the GPU's path, on which the host never looks at a value between log points."""
    set_up = Updater.__init__

    def init(self, *arguments):
        set_up(self, *arguments)
        self.decide_on_device = True

    Updater.__init__ = init


@pytest.mark.parametrize(
    ("kind", "before"), [("nan_loss", None), ("inf_loss", None), ("nan_gradient", None), ("nan_loss", decide_on_device)]
)
def test_non_finite_value_on_one_rank_skips_the_update_everywhere(tmp_path, kind, before):
    job = run(
        *toy.train(tmp_path, *STATEFUL, "train.max_steps=6"), ranks=2, env={"TOY_FAULT": f"{kind}:5:1"}, before=before
    )
    folders = checkpoints.by_step(tmp_path / "ckpts")
    for file in ("model.safetensors", "optimizer.safetensors", "state.safetensors"):
        torch.testing.assert_close(load_file(folders[5] / file), load_file(folders[4] / file), rtol=0, atol=0)
    assert not torch.equal(
        last_weights(tmp_path)["head.weight"], load_file(folders[5] / "model.safetensors")["head.weight"]
    )
    assert all(tensor.isfinite().all() for tensor in last_weights(tmp_path).values())
    (event,) = events(tmp_path, "skipped_update")
    batch = [f"cloud_{index}" for _, index, _ in Order(0, "main", [30], [1]).draws(40, 50)]
    assert (event["step"], event["samples"]) == (5, batch if kind == "nan_gradient" else batch[5:])
    assert job.output.count("Step 5: skipped") == 1


def test_deciding_on_the_device_trains_the_same_weights(reference, tmp_path):
    overrides = (*STATEFUL, "optimizer.name=sgd", "train.clip_norm=0.3")
    options = {"env": {"TOY_FAULT": "nan_loss:1,7"}}
    run(*toy.train(tmp_path / "host", *overrides), **options)
    run(
        *toy.train(tmp_path / "device", *overrides, "log.every_steps=5", "checkpoint.every_steps=50"),
        before=decide_on_device,
        **options,
    )
    assert_same_weights(tmp_path / "device", tmp_path / "host", atol=1e-6)
    assert [event["step"] for event in events(tmp_path / "device", "skipped_update")] == [1, 7]


def test_a_non_finite_value_skips_only_its_own_objective(tmp_path):
    run(*toy.train(tmp_path, "task.three_objectives=true"), env={"TOY_FAULT": "nan_loss:3"})
    line = read_json_lines(tmp_path / "metrics.jsonl")[2]
    assert {key for key in line if key.startswith("loss/")} == {"loss/echo/loss", "loss/rebuild/loss"}


def test_too_many_skips_stop_the_run(tmp_path):
    job = run(*toy.train(tmp_path), ranks=2, env={"TOY_FAULT": "nan_loss:3,4,5,6,7,8,9:0"}, code=1)
    assert "Stopped at step 8" in job.output and "Traceback" not in job.output
    assert json.loads((tmp_path / "status.json").read_text())["state"] == "failed"


def test_fp16_overflow_is_no_fault_but_a_nan_loss_is(tmp_path):
    def scales(run_dir):
        return [line["loss_scale"] for line in read_json_lines(run_dir / "metrics.jsonl")]

    run(
        *toy.train(tmp_path / "a", "precision=fp16", "train.max_skipped_updates=0"), env={"TOY_FAULT": "nan_gradient:9"}
    )
    assert scales(tmp_path / "a")[8] == scales(tmp_path / "a")[7] / 2
    run(*toy.train(tmp_path / "b", "precision=fp16"), env={"TOY_FAULT": "nan_loss:9"})
    assert scales(tmp_path / "b")[8] == scales(tmp_path / "b")[7]
    assert len(events(tmp_path / "b", "skipped_update")) == 1


def test_replay_names_the_sample_and_the_operation(tmp_path):
    fault = {"TOY_FAULT": "nan_sample:7"}
    run(*toy.train(tmp_path, "checkpoint.every_steps=50"), ranks=2, env=fault)
    before = sorted(tmp_path.rglob("*"))
    for event in events(tmp_path, "skipped_update")[::3]:  # before the first checkpoint, and after one
        job = run("replay", "--run_dir", tmp_path, "--config", toy.CONFIG, "--step", event["step"], env=fault, code=1)
        assert "Samples at fault: cloud_7\n" in job.output and "sqrt" in job.output and "toy.py" in job.output
    assert "finite" in run("replay", "--run_dir", tmp_path, "--config", toy.CONFIG, "--step", 8).output
    assert sorted(tmp_path.rglob("*")) == before


def test_replay_finds_a_fault_in_the_backward_pass(reference):
    job = run(
        "replay",
        "--run_dir",
        reference(),
        "--config",
        toy.CONFIG,
        "--step",
        5,
        env={"TOY_FAULT": "nan_gradient:5"},
        code=1,
    )
    assert "SqrtBackward" in job.output


@pytest.mark.parametrize(("name", "ranks", "fault"), [("SIGTERM", 2, "5:1"), ("SIGINT", 1, "5")])
def test_signal_in_training_saves_the_last_step(reference, tmp_path, name, ranks, fault):
    command = toy.train(tmp_path, "train.num_workers=2")
    job = run(*command, ranks=ranks, env={"TOY_FAULT": f"{name}:{fault}"}, code=128 + getattr(signal, name))
    assert saved_steps(tmp_path)[-1] == 5 and "Traceback" not in job.output
    run(*command, ranks=ranks)
    assert_same_weights(tmp_path, reference(ranks=ranks))


def terminate_while_saving():
    publish = checkpoints.publish

    def slow_publish(*arguments):
        os.killpg(0, signal.SIGTERM)
        time.sleep(0.3)
        publish(*arguments)

    checkpoints.publish = slow_publish


def test_signal_while_saving(tmp_path):
    run(*toy.train(tmp_path, "train.num_workers=1"), ranks=2, before=terminate_while_saving, code=143)
    last = read_json_lines(tmp_path / "metrics.jsonl")[-1]["step"]
    assert 2 <= last < 12 and checkpoints.newest_sound(tmp_path / "ckpts").manifest["step"] == last


@pytest.mark.parametrize(("kind", "step"), [("term_in_eval", 6), ("kill_in_eval", 6), ("kill_in_eval", 12)])
def test_evaluation_cut_short_is_redone(reference, tmp_path, kind, step):
    job = Job(*toy.train(tmp_path, "train.num_workers=1"), ranks=2, env={"TOY_FAULT": f"{kind}:{step}"}).wait()
    assert all(job.codes) and step not in checkpoints.by_step(tmp_path / "eval_history"), job.output
    assert kind == "kill_in_eval" or (job.codes, saved_steps(tmp_path)[-1]) == ([143, 143], step)
    run(*toy.train(tmp_path), ranks=2)
    histories = [
        {at: read_results(folder) for at, folder in checkpoints.by_step(run_dir / "eval_history").items()}
        for run_dir in (tmp_path, reference(ranks=2))
    ]
    assert histories[0] == histories[1] and list(histories[0]) == [6, 12]
    assert [line["step"] for line in read_json_lines(tmp_path / "metrics.jsonl") if "val/loss" in line] == [6, 12]


def test_time_budget_pauses_and_each_launch_makes_progress(reference, tmp_path):
    for step in (1, 2):
        assert "Paused" in run(*toy.train(tmp_path, "train.max_minutes=0"), ranks=2).output
        assert json.loads((tmp_path / "status.json").read_text()) == {"state": "paused", "step": step}
    run(*toy.train(tmp_path), ranks=2)
    assert_same_weights(tmp_path, reference(ranks=2))


def test_live_run_is_locked_and_a_dead_one_is_not(tmp_path):
    live = Job(*toy.train(tmp_path, "train.num_workers=1"), env={"TOY_SLEEP": "600"})
    try:
        wait_until((tmp_path / "status.json").exists)
        assert "Another process is training" in run(*toy.train(tmp_path), code=2).output
    finally:
        os.kill(live.processes[0].pid, signal.SIGKILL)  # not its worker, which has inherited the lock
    assert "starts from step 0" in run(*toy.train(tmp_path)).output


def test_exception_on_one_rank_ends_all(tmp_path):
    job = run(*toy.train(tmp_path, "train.num_workers=1"), ranks=3, env={"TOY_FAULT": "crash:4:2"}, code=1)
    assert "a bug in the task" in job.output


def test_unreadable_sample_is_named_and_nothing_is_lost(reference, tmp_path):
    index = Order(0, "main", [23], [1]).draws(14, 15)[0][1]  # step 2, on rank 1
    job = run(*toy.train(tmp_path, "train.num_workers=1"), ranks=2, env={"TOY_FAULT": f"bad_sample:{index}"}, code=2)
    assert job.output.count(f"cloud_{index}: OSError: the disk says no") == 1 and "Traceback" not in job.output
    assert saved_steps(tmp_path) == [1]
    run(*toy.train(tmp_path), ranks=2)
    assert_same_weights(tmp_path, reference(ranks=2))


def test_unreadable_samples_are_skipped_reproducibly_up_to_the_limit(tmp_path):
    fault = {"TOY_FAULT": "bad_sample:3,11"}
    overrides = ("train.max_skipped_samples=2", "optimizer.name=sgd")
    run(*toy.train(tmp_path / "a", *overrides), env=fault)
    run(*toy.train(tmp_path / "b", *overrides, "train.num_workers=1"), env=fault, ranks=2)
    assert_same_weights(tmp_path / "a", tmp_path / "b", atol=1e-6)
    assert {event["sample"] for event in events(tmp_path / "b", "skipped_sample")} == {"cloud_3", "cloud_11"}
    job = run(*toy.train(tmp_path / "c", "train.max_skipped_samples=1"), env=fault, code=2)
    assert "Cannot read 2 training sample" in job.output
