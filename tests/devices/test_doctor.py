"""`stepkeel doctor`, on this machine and with planted faults."""

import getpass
import re
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from engines.commands.doctor import examine, machine
from engines.commands.doctor.trials import Lab, Trial
from engines.main import main

CHECKS = ["fp32", "bf16", "fp16", "exact resume", "rank agreement", "sharding"]


def verdicts(printed):
    return {name: (state, text) for name, state, text in re.findall(r"^(\w[\w ]+?) +(ok|FAILED) +(.*)", printed, re.M)}


def lab(folder, probe, timeout=120):
    return Lab(folder, timeout, f"tests.devices.planted:{probe}", "forkserver")  # the one that has imported torch


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch):
    import tests.support.processes  # noqa: F401

    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


def test_this_machine_passes_and_nothing_is_left_behind(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("engines.commands.doctor.Lab", partial(Lab, start_method="forkserver"))
    code, printed = main(["doctor", "--folder", str(tmp_path)]), capsys.readouterr().out
    assert code == 0 and {name: state for name, (state, _) in verdicts(printed).items()} == dict.fromkeys(CHECKS, "ok")
    assert "resumed from 6: the same bits" in printed and "2 ranks on cpu" in printed
    block = printed[printed.index("```text") :]
    assert block.endswith("```\n") and f"torch {torch.__version__}" in block and getpass.getuser() not in block
    assert not list(tmp_path.iterdir())


def test_noise_that_no_seed_controls_fails_resume_and_ranks(tmp_path, capsys):
    assert examine(lab(tmp_path, "Unseeded")) == 1
    found = verdicts(capsys.readouterr().out)
    assert [name for name in CHECKS[3:] if found[name][0] == "FAILED" and "differ" in found[name][1]] == CHECKS[3:]


def test_a_crash_fails_its_own_check_and_shows_its_last_words(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("engines.commands.doctor.check_ranks", lambda lab, peers: [])
    assert examine(lab(tmp_path, "Fragile")) == 1
    printed = capsys.readouterr().out
    found = verdicts(printed)
    assert found["fp32"][0] == found["exact resume"][0] == "ok"
    assert found["bf16"] == ("FAILED", "the process ended with code 70") and "the driver gives up" in printed
    assert found["fp16"] == ("FAILED", "RuntimeError: no kernel for Half") and "planted.py" in printed


def test_a_hang_is_cut_short(tmp_path):
    started = time.monotonic()
    # Killed before its first checkpoint, the probe waits for one for ever.
    outcome = lab(tmp_path, "Fragile", timeout=1).run([Trial("stuck", dies_at=0)])["stuck"]
    assert outcome.failure == "no answer in 1 s" and time.monotonic() - started < 60


def test_gpus_are_listed_and_a_build_without_cuda_is_named(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr("torch.version.cuda", None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert "a build without CUDA" in machine.hardware()["lines"]["gpu"]

    gpu = SimpleNamespace(name="Big", total_memory=80 * 2**30, major=9, minor=0)
    answers = {"cuda.is_available": True, "cuda.device_count": 2, "cuda.get_device_properties": gpu}
    answers |= {"accelerator.current_accelerator": torch.device("cuda"), "accelerator.device_count": 2}
    for name, answer in answers.items():
        monkeypatch.setattr(f"torch.{name}", lambda *args, answer=answer, **kwargs: answer)
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    found = machine.hardware()
    assert found["peers"] == 2 and found["lines"]["cuda:1"] == "Big, 80.0 GiB, capability 9.0"


def test_bad_arguments(tmp_path, capsys, monkeypatch):
    assert main(["doctor", "--folder", str(tmp_path / "missing")]) == 2 and "--folder" in capsys.readouterr().err
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["doctor"]) == 2 and "no launcher" in capsys.readouterr().err
