"""The package as users get it: installed outside the checkout, and run from a project of their own."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from engines.configuration.presets import BUILT_IN_FOLDER, presets_in

ROOT = Path(__file__).parent.parent
PACKAGES = ("engines", "funcs", "models", "data", "configs")


def call(*command, cwd=None, code=0):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    call("git", "init", "-q", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "test", cwd=folder)
    return folder


def install(source, folder):
    """A new environment that borrows this one's dependencies, but not its editable Stepkeel."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    site = next(folder.glob("lib/python*/site-packages"))
    call(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", "--no-compile", source)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def scripts(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("environment"))


@pytest.fixture
def project(tmp_path):
    for name in ("models", "data"):
        (tmp_path / "project" / name).mkdir(parents=True)
    shutil.copy(ROOT / "examples/moons.py", tmp_path / "project/models/mine.py")
    (tmp_path / "project/data/notes.py").touch()
    (tmp_path / "project/mine.yaml").write_text("task_class: models.mine.Moons\ntrain: {max_steps: 2}")
    return tmp_path / "project"


def test_wheel_holds_every_file(wheel):
    files = {p.relative_to(ROOT).as_posix() for name in PACKAGES for p in (ROOT / name).rglob("*") if p.is_file()}
    assert {name for name in files if "__pycache__" not in name} <= set(zipfile.ZipFile(wheel).namelist())


def test_main_job_runs_from_a_wheel_beside_the_users_own_folders(scripts, project):
    launch = [scripts / "python", "-m", "accelerate.commands.launch", "-m", "engines.main", "--mode"]
    call(*launch, "train", "train.max_steps=3", cwd=project)
    assert "accuracy" in call(scripts / "stepkeel", "--mode", "eval", cwd=project)
    call(scripts / "stepkeel", "--mode", "infer", "--input_dir", "outputs/image/digits/samples", cwd=project)
    assert (project / "outputs/image/digits/infer/samples/predictions.jsonl").read_text().count('"confidence"') == 20


EVERY_MODE = """
import sys
from engines.main import main
for preset in sys.argv[1:]:
    for mode in (["train", "--config", preset], ["eval"], ["infer", "--input_dir", f"outputs/{preset}/samples"]):
        assert main(["--run_dir", f"outputs/{preset}", "--mode", *mode]) == 0
assert all(sys.prefix in module.__file__ for name, module in sys.modules.items() if name.startswith("funcs."))
"""


def test_every_recipe_runs_in_every_mode_from_the_wheel(scripts, project):
    presets = [name for name in presets_in(BUILT_IN_FOLDER) if name.endswith("smoke")]
    call(scripts / "python", "-c", EVERY_MODE, *presets, cwd=project)
    assert len(list(project.glob("outputs/*/*/infer/samples/predictions.jsonl"))) == len(presets)


def test_a_regular_package_hides_ours_but_not_the_users_task(scripts, project):
    (project / "models/__init__.py").touch()
    call(scripts / "stepkeel", "--mode", "train", "--config", "mine.yaml", cwd=project)
    assert f"{project}/models/__init__.py hides" in call(scripts / "stepkeel", "--mode", "train", cwd=project, code=2)


def test_install_from_a_git_url(repository, project, tmp_path):
    scripts = install(f"git+{repository.as_uri()}", tmp_path / "environment")
    listed = [line.split()[0] for line in call(scripts / "stepkeel", "--list", cwd=project).splitlines()]
    assert listed == sorted(presets_in(BUILT_IN_FOLDER))
    assert "Finished" in call(scripts / "stepkeel", "--mode", "train", "train.max_steps=2", cwd=project)
