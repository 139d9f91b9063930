"""The real launchers, in fresh interpreters."""

import json
import os
import shutil
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

import psutil
import pytest

from engines.configuration.extras import extras_for
from tests.support import toy
from tests.support.processes import assert_same_weights, free_port, is_alive, last_checkpoint, run, wait_until

ROOT = Path(__file__).parent.parent
ACCELERATE = [Path(sys.executable).with_name("accelerate"), "launch"]


def start(*command, **env):
    words = list(map(str, command))
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | env
    return subprocess.Popen(
        words, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process):
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    return output


@pytest.mark.skipif(not (ROOT / ".venv/installed").exists(), reason="launch.sh has not set up this checkout")
def test_launch_script_runs_two_real_ranks_that_die_with_their_launcher(tmp_path):
    arguments = toy.train(tmp_path, "train.num_workers=1")[2:]
    launcher = start(ROOT / "launch.sh", "train", *arguments, NUM_PROCESSES="2", TOY_SLEEP="600")
    family = []
    try:
        wait_until(
            lambda: (
                len(psutil.Process(launcher.pid).children(recursive=True)) >= 4 and (tmp_path / "status.json").exists()
            ),
            400,
        )
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert "2 process(es)" in (tmp_path / "logs/train.log").read_text()
        launcher.kill()
        wait_until(lambda: not any(map(is_alive, family)), 30)
    finally:
        launcher.kill()
        for process in filter(is_alive, family):
            process.kill()


@pytest.mark.parametrize(
    ("arguments", "extras"),
    [
        ("", "digits"),
        ("--mode infer --input_dir photos", "digits image"),
        ("task.root=photos", "image"),
        ("--config segmentation/demo", "segmentation"),
        ("--config=volume/smoke", "volume demo"),
        ("--config volume/decathlon", "volume"),
        ("--config own.yaml", "lidar"),
        ("--run_dir run", "fusion"),
        ("--run_dir run --checkpoint best", "fusion"),
        ("--run_dir new", "digits"),
        ("--checkpoint run", "fusion"),
        ("--checkpoint someone/model", "all"),
        ("task_class=mine.Task", ""),
        ("--config no/such", ""),
    ],
)
def test_a_command_line_needs_its_own_recipes_extra(arguments, extras, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.yaml").write_text("base: lidar/las")
    Path("run").mkdir()
    Path("run/config.yaml").write_text("task_class: funcs.fusion.task.FusionTask")
    assert extras_for(arguments.split()) == extras.split()
    declared = ConfigParser()
    declared.read(ROOT / "setup.cfg")
    assert set(extras.split()) <= set(declared["options.extras_require"])


# Stands for python3 and for the environment's own. It notes each install and launch, and really resolves the extras.
NOTING_PYTHON = f"""#!/usr/bin/env bash
case $2 in
    venv) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
    pip) echo "install ${{*: -1}}" >>"$NOTES" ;;
    engines.main) echo launch >>"$NOTES" ;;
    *) exec "{sys.executable}" "$@" ;;
esac
"""


def test_launch_script_installs_an_extra_once_when_its_recipe_is_asked_for(tmp_path):
    root, python, notes = tmp_path / "a checkout", tmp_path / "python", tmp_path / "notes"
    root.mkdir()
    for name in ("launch.sh", "setup.cfg", "constraints.txt"):
        shutil.copy(ROOT / name, root)
    python.write_text(NOTING_PYTHON)
    python.chmod(0o755)

    def installs(*arguments, **env):
        notes.write_text("")
        finish(start(root / "launch.sh", *arguments, PYTHON=str(python), NOTES=str(notes), **env))
        *before, last = notes.read_text().splitlines()
        assert last == "launch"
        return [line.removeprefix(f"install {root}") for line in before]

    assert installs("train", "--run_dir", tmp_path / "new") == ["", "[digits]"]
    assert installs("train", "--run_dir", tmp_path / "new") == installs("eval", "--config", "examples/moons.yaml") == []
    assert installs("train", "--config", "volume/demo") == ["[volume,demo]"]
    assert installs("infer", "--config", "volume/demo", EXTRAS="heic volume") == ["[heic]"]
    misspelt = start(root / "launch.sh", "train", PYTHON=str(python), NOTES=str(notes), EXTRAS="hiec")
    assert "no extra 'hiec'" in misspelt.communicate()[0] and misspelt.returncode == 2
    (root / "constraints.txt").write_text("torch==3")
    assert installs("train", "--config", "volume/template") == ["", "[volume]"]


@pytest.mark.skipif(psutil.cpu_count() < 2, reason="needs two cores")
@pytest.mark.parametrize(("threads", "flags"), [("1", []), ("2", ["--cpu", "--num_processes", 2])])
def test_a_lone_process_says_when_it_leaves_cores_idle_or_was_to_be_two(tmp_path, threads, flags):
    arguments = toy.train(tmp_path, "train.max_steps=1")
    output = finish(
        start(*ACCELERATE, *flags, "-m", "engines.main", *arguments, OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads)
    )
    assert ("set OMP_NUM_THREADS" in output) == (threads == "1")
    assert ("Only one process is running" in output) == bool(flags)


@pytest.fixture
def two_machines():
    """Two network namespaces joined by a cable."""
    names = [f"keel{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        steps = [f"netns add {names[1]}", f"link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}"]
        for number, name in enumerate(names, start=1):
            steps += [f"-n {name} addr add 10.77.0.{number}/24 dev eth0"]
            steps += [f"-n {name} link set {link} up" for link in ("eth0", "lo")]
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_two_machines_train_the_same_bits_as_two_local_ranks(two_machines, tmp_path):
    options = ["--multi_gpu", "--num_machines", 2, "--num_processes", 2]
    options += ["--main_process_ip", "10.77.0.1", "--main_process_port", free_port()]
    job = ["-m", "engines.main", *toy.train(tmp_path / "machines")]
    launchers = [
        start(
            "ip", "netns", "exec", name, *ACCELERATE, *options, "--machine_rank", rank, *job, GLOO_SOCKET_IFNAME="eth0"
        )
        for rank, name in enumerate(two_machines)
    ]
    try:
        for launcher in launchers:
            finish(launcher)
    finally:
        for launcher in launchers:
            launcher.kill()
    assert json.loads((last_checkpoint(tmp_path / "machines") / "manifest.json").read_text())["processes"] == 2
    run(*toy.train(tmp_path / "local"), ranks=2)
    assert_same_weights(tmp_path / "machines", tmp_path / "local")
