"""FSDP2, which takes the same path over gloo as on GPUs."""

from functools import partial

import pytest
import torch

from engines.saving.scoreboard import read_results
from tests.support import toy
from tests.support.processes import Job, assert_same_weights, die_in_step, last_checkpoint, run

COMMON = ("train.ema_decay=0.5", "train.clip_norm=0.5", "optimizer.eps=1e-3")
SHARDED = (*COMMON, "train.sharded=true", "train.shard_modules=[Sequential]")


def test_sharded_run_trains_and_scores_like_a_plain_one(reference):
    sharded, plain = reference(*SHARDED, ranks=2), reference(*COMMON)
    assert len(list((last_checkpoint(sharded) / "optimizer_shards").glob("*.distcp"))) == 2
    for file in ("model.safetensors", "ema.safetensors"):
        assert_same_weights(sharded, plain, atol=1e-5, file=file)
    folders = [run_dir / "eval_history/epoch_3_step_12" for run_dir in (sharded, plain)]
    for name in ("val", "single"):  # 7 batches and 1, so one rank pads
        ours, theirs = (read_results(folder)[name] for folder in folders)
        assert ours["seen"] == theirs["seen"] and ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)


@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 3), (2, 1), (1, 2)])
def test_sharded_run_resumes_on_any_process_count(reference, tmp_path, before, after):
    Job(*toy.train(tmp_path, *SHARDED), ranks=before, before=partial(die_in_step, 6)).wait()
    assert "Resuming at step 4" in run(*toy.train(tmp_path, *SHARDED), ranks=after).output
    assert_same_weights(tmp_path, reference(*SHARDED, ranks=2), atol=0 if before == after else 1e-5)


def test_sharded_run_skips_a_nan(tmp_path):
    job = run(*toy.train(tmp_path, *SHARDED, "train.max_steps=3"), ranks=2, env={"TOY_FAULT": "nan_gradient:2:1"})
    assert job.output.count("skipped 'train'") == 1


@pytest.mark.parametrize(
    ("variable", "name"), [("ACCELERATE_USE_DEEPSPEED", "DeepSpeed"), ("ACCELERATE_USE_FSDP", "FSDP1")]
)
def test_other_back_ends_are_refused_by_name(tmp_path, variable, name):
    assert f"{name} is not supported" in run(*toy.train(tmp_path), env={variable: "true"}, code=2).output


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("overrides", [SHARDED, ("task.batch_norm=true", "train.sync_batch_norm=true")])
def test_collective_forwards_resume_on_gpus(tmp_path, overrides):
    options = {"ranks": 2, "on_gpu": True}
    run(*toy.train(tmp_path / "whole", *overrides), **options)
    Job(*toy.train(tmp_path / "killed", *overrides), before=partial(die_in_step, 6), **options).wait(600)
    run(*toy.train(tmp_path / "killed", *overrides), **options)
    assert_same_weights(tmp_path / "killed", tmp_path / "whole", atol=1e-5)
