"""`python -m benchmarks.gpu`, at toy size."""

import multiprocessing
import sys
import warnings
from unittest import mock

import pytest

from benchmarks import gpu
from benchmarks.gpu_cases import CASES
from engines.configuration.presets import BUILT_IN_FOLDER
from tests.devices.pretend import IS_AVAILABLE, REQUIREMENT, pretending
from tests.support.processes import called_apart


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(gpu, "SECONDS_FOR_A_TRIAL", 200)


def test_it_runs_the_doctor_and_measures_every_recipe(capfd):
    code, printed = gpu.main([]), capfd.readouterr().out
    assert code == 0 and "All checks passed" in printed, printed
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith("| ")][2:]
    assert {row[0].split("/")[0] for row in rows} == {path.name for path in BUILT_IN_FOLDER.iterdir() if path.is_dir()}
    for row in rows:
        ours, plain, ratio = (float(cell.replace(",", "")) for cell in row[4:7])
        assert len(row) == len(gpu.HEADINGS) and ratio == pytest.approx(ours / plain, rel=0.05, abs=0.02)


def row_without(package, recipe, folder):
    sys.modules[package] = None
    gpu.write_row(recipe, folder, True)
    return (folder / "row.json").read_text()


def test_a_missing_extra_is_skipped_by_name_and_a_hang_is_cut_short(tmp_path):
    assert "skipped: no nibabel, from the extra `volume`" in called_apart(row_without, "nibabel", "volume", tmp_path)
    context = multiprocessing.get_context("forkserver")
    assert gpu.row_of("mesh", tmp_path / "mesh", True, 0, context) == ["FAILED: no answer in 0 s"]


def row_on_cuda(folder):
    def sync_debug_mode(mode):
        for _ in range(3 * (mode == "warn")):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    answers = {"max_memory_allocated": lambda: 2.5e9, "mem_get_info": lambda device: (1000, 1000)}
    answers |= {"reset_peak_memory_stats": lambda: None, "set_sync_debug_mode": sync_debug_mode}
    with pretending("cuda") as watch, mock.patch.multiple("torch.cuda", **answers):
        return dict(zip(gpu.HEADINGS[1:], gpu.measure(CASES["volume"], folder, True), strict=True)), [*watch.faults]


@pytest.mark.skipif(not IS_AVAILABLE, reason=REQUIREMENT)
def test_on_cuda_it_reports_memory_and_waits(tmp_path):
    row, faults = called_apart(row_on_cuda, tmp_path)
    assert not faults and (row["Precision"], row["Peak GB"], row["Host waits a step"]) == ("bf16", "2.50", "1.50")
