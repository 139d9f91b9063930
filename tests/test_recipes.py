"""What every recipe must do, shown on its smoke preset with real processes."""

import json
import math
import signal
from functools import partial

import pytest

import engines
from engines.configuration.presets import BUILT_IN_FOLDER, presets_in, summary
from engines.runtime.storage import read_json_lines
from engines.saving.scoreboard import read_results, scalars
from tests.support.processes import Job, assert_same_weights, die_in_step, run, saved_steps

PRESETS = presets_in(BUILT_IN_FOLDER)
SMOKE = [name for name in PRESETS if name.endswith("smoke")]


def training(preset, run_dir, *overrides):
    return "--mode", "train", "--config", preset, "--run_dir", run_dir, "checkpoint.every_steps=2", *overrides


def kill_and_resume(command, run_dir, **options):
    killed = Job(*command, before=partial(die_in_step, 4), **options).wait()
    assert killed.codes == [-signal.SIGKILL], killed.output
    assert saved_steps(run_dir)[-1] < 4
    run(*command, **options)


@pytest.fixture(scope="module", params=SMOKE)
def trained(request, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("run")
    run(*training(request.param, run_dir))
    return request.param, run_dir


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_loads_and_says_what_it_is(preset):
    assert engines.load_config(preset).name == preset
    assert summary(PRESETS[preset])


def test_killed_run_resumes_to_the_same_bits(trained, tmp_path):
    preset, reference = trained
    kill_and_resume(training(preset, tmp_path, "train.num_workers=1"), tmp_path)
    assert_same_weights(tmp_path, reference)


def test_two_ranks_evaluate_like_one(trained, tmp_path):
    results = []
    for ranks in (1, 2):
        run("--mode", "eval", "--run_dir", trained[1], "--output_dir", tmp_path / str(ranks), ranks=ranks)
        results.append(read_results(tmp_path / str(ranks)))
    alone, together = ({k: v for k, v in scalars(result).items() if "second" not in k} for result in results)
    assert alone and together == pytest.approx(alone, rel=1e-9, abs=1e-12)
    assert [m["num_samples"] for m in results[0].values()] == [m["num_samples"] for m in results[1].values()]


def test_infer_and_python_agree(trained, tmp_path):
    run_dir = trained[1]
    run("--mode", "infer", "--run_dir", run_dir, "--input_dir", run_dir / "samples", "--output_dir", tmp_path / "cli")
    lines = read_json_lines(tmp_path / "cli" / "predictions.jsonl")
    assert lines and all((tmp_path / "cli" / name).exists() for line in lines for name in line["outputs"].values())
    again = engines.load(run_dir, device="cpu").predict(run_dir / "samples", tmp_path / "python")
    untimed = [[{k: v for k, v in line.items() if "second" not in k} for line in found] for found in (lines, again)]
    assert untimed[0] == json.loads(json.dumps(untimed[1]))


def assert_trains_cleanly(run_dir):
    assert math.isfinite(read_json_lines(run_dir / "metrics.jsonl")[-1]["loss"])
    assert not [event for event in read_json_lines(run_dir / "logs/events.jsonl") if event["event"] == "skipped_update"]


@pytest.mark.parametrize("preset", SMOKE)
def test_trains_on_two_ranks_in_bf16(preset, tmp_path):
    run(*training(preset, tmp_path, "precision=bf16", "train.max_steps=2", "eval.max_samples=1"), ranks=2)
    assert_trains_cleanly(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("preset", SMOKE)
def test_mixed_precision_on_gpu(preset, precision, tmp_path):
    run(*training(preset, tmp_path, f"precision={precision}"), on_gpu=True)
    assert_trains_cleanly(tmp_path)
    run("--mode", "infer", "--run_dir", tmp_path, "--input_dir", tmp_path / "samples", on_gpu=True)


@pytest.mark.gpu
@pytest.mark.parametrize("preset", SMOKE)
def test_exact_resume_on_gpu(preset, tmp_path):
    run(*training(preset, tmp_path / "whole", "deterministic=true"), on_gpu=True)
    kill_and_resume(training(preset, tmp_path / "killed", "deterministic=true"), tmp_path / "killed", on_gpu=True)
    assert_same_weights(tmp_path / "killed", tmp_path / "whole")
