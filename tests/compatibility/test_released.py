"""What each release offered and stored still works. `record.py` wrote the folders here, with that release's code."""

import functools
import importlib
import inspect
import json
import tarfile
from pathlib import Path

import pytest

import engines
from tests.compatibility import record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
RUNS = [(release, preset) for release in RELEASES for preset in json.loads((release / "runs.json").read_text())]


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def surface(request):
    return json.loads((request.param / "surface.json").read_text())


def accepts(func, released):
    """Whether the released parameters can still be given: by position, by name, and leaving out the optional ones."""
    names = [name.strip("*=") for name in released]
    positional = [name.strip("=") for name in released if name[0] != "*"]
    if not released and not record.parameters(func):
        return True
    signature = inspect.signature(func)
    try:
        signature.bind(**dict.fromkeys(names))
        signature.bind(**dict.fromkeys(name.strip("*") for name in released if name[-1] != "="))
        by_position = signature.bind_partial(*positional).arguments
    except TypeError:
        return False
    return all(name == given or isinstance(given, tuple) for name, given in by_position.items())


@pytest.mark.parametrize(
    ("func", "expected"),
    [
        (lambda a, b=1, c=2: None, True),
        (lambda b, a=1: None, False),
        (lambda a, b: None, False),
        (lambda a, c=1: None, False),
        (lambda a, b=1, *, c: None, False),
    ],
)
def test_the_comparison_of_signatures(func, expected):
    assert accepts(func, ["a", "b="]) == expected


def test_names_and_their_arguments(surface):
    assert [name for name in surface["exported"] if not hasattr(engines, name)] == []
    broken = []
    for path, names in surface["names"].items():
        module = importlib.import_module(path)
        for name, released in names.items():
            found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
            if found is None or not (accepts(found, released.split()) or takes_renamed(found, released.split())):
                broken.append(f"{path}.{name}({released})")
    assert not broken, "\n".join(broken)


def takes_renamed(settings, released):
    """A settings class takes a renamed key under its old name too, which its signature does not show."""
    if not hasattr(settings, "__dataclass_fields__") or any(name[-1] != "=" for name in released):
        return False
    try:
        default = settings()
        return settings(**{name.strip("*="): getattr(default, name.strip("*=")) for name in released}) == default
    except (TypeError, AttributeError):
        return False


def test_flags(surface):
    for path, released in surface["flags"].items():
        assert set(released.split()) <= set(record.flags_of(importlib.import_module(path).main)), path


def test_presets_and_keys(surface):
    assert [engines.load_config(preset).name for preset in surface["presets"]] == surface["presets"]
    for task_class, (preset, keys) in surface["keys"].items():
        config, stated = engines.load_config(preset), {"task_class": task_class}
        assert engines.import_task_class(task_class) is engines.import_task_class(config.task_class)
        for key in set(keys.split()) - {"task_class"}:
            *sections, last = key.split(".")
            value = functools.reduce(getattr, key.split("."), config)
            plain = json.loads(json.dumps(value, default=vars))
            functools.reduce(lambda parent, name: parent.setdefault(name, {}), sections, stated)[last] = plain
        assert engines.load_config({"base": preset, **stated}).task == config.task


@pytest.mark.parametrize(("release", "preset"), RUNS, ids=[f"{release.name}-{preset}" for release, preset in RUNS])
def test_a_stored_run_resumes_scores_and_predicts_as_it_did(release, preset, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    with tarfile.open(release / f"{preset.replace('/', '_')}.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    if preset == "fusion/smoke":
        # Its data are a 2D network's scores, made again here, and their digest changes with a processor's last bit.
        stored = json.loads(next(tmp_path.glob("ckpts/*/manifest.json")).read_text())["data"]["files"]
        monkeypatch.setattr("data.fusion.batch_files.BatchFiles.fingerprint", lambda self: stored.split()[-1])
    seen = record.observe(tmp_path)
    for name, expected in json.loads((release / "runs.json").read_text())[preset].items():
        found = {key: seen[name].get(key) for key in expected}
        assert found == pytest.approx(expected, rel=2e-3, abs=2e-3), name  # other processors round differently
