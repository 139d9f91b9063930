"""Run folders written by released versions. They are never regenerated: a new format adds a folder here."""

import shutil
from pathlib import Path

import pytest

from engines.config import FORMAT_VERSION
from tests.support import toy
from tests.support.processes import assert_same_weights

STORED = Path(__file__).with_name("stored")
OVERRIDES = ("train.ema_decay=0.9", "optimizer.eps=1e-3")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_evaluates_and_resumes_to_todays_result(reference, tmp_path, command, version):
    run_dir = shutil.copytree(STORED / f"format_{version}", tmp_path / "run")
    assert "num_samples 101" in command(*toy.use("eval", run_dir))
    assert "Resuming at step 4" in command(*toy.train(run_dir, *OVERRIDES))
    for file in ("model.safetensors", "ema.safetensors"):  # other processors round differently
        assert_same_weights(run_dir, reference(*OVERRIDES), atol=1e-4, file=file)


def test_a_stored_config_serves_as_a_file_for_its_run_and_for_a_new_one(tmp_path, command):
    run_dir = shutil.copytree(STORED / "format_1", tmp_path / "run")
    stored = next(run_dir.glob("ckpts/*/config.yaml"))
    assert "num_samples 101" in command("--mode", "eval", "--config", stored, "--run_dir", run_dir)
    command("--mode", "train", "--config", stored, "--run_dir", tmp_path / "new", "train.max_steps=1")
    again = tmp_path / "new/config.yaml"
    assert "Finished (1 steps)" in command("--mode", "train", "--config", again, "--run_dir", tmp_path / "newer")
