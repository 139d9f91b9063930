"""What each release stored still works. `record.py` wrote the folders here, with that release's code."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.compatibility import record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/runs.json"))
RUNS = [(release, preset) for release in RELEASES for preset in json.loads((release / "runs.json").read_text())]


@pytest.mark.parametrize(("release", "preset"), RUNS, ids=[f"{release.name}-{preset}" for release, preset in RUNS])
def test_a_stored_run_resumes_scores_and_predicts_as_it_did(release, preset, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    with tarfile.open(release / f"{preset.replace('/', '_')}.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    seen = record.observe(tmp_path)
    for name, expected in json.loads((release / "runs.json").read_text())[preset].items():
        found = {key: seen[name].get(key) for key in expected}
        assert found == pytest.approx(expected, rel=2e-3, abs=2e-3), name  # other processors round differently
