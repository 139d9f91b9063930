"""Prepared cases on disk."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from data.formats.decathlon import read_layout
from data.volume import datasets
from data.volume.augmentation import Augmenter
from data.volume.datasets import TrainingWindows
from data.volume.intensity import Normalisation
from data.volume.plan import Plan
from data.volume.store import Store
from engines import load_config
from engines.errors import RunFailed
from tests.volume.scans import phantom, save, write_dataset

EVERY_STEP = load_config("volume/template_gpu").task.augment
PLAN = Plan([Normalisation("zscore")], [1.5] * 3, [8] * 3, "sliding_window", [8] * 3, [0, 7, 300], ["", "a", "b"], [])


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path / "data", count=3)


@pytest.fixture
def reads(monkeypatch):
    names, read = [], datasets.read_scan
    monkeypatch.setattr(datasets, "read_scan", lambda paths, n: names.append(paths[0].name[:6]) or read(paths, n))
    return names


def windows(root, folder, plan=PLAN, cache_bytes=0):
    augmenter = Augmenter(EVERY_STEP, plan.patch, 0.5, torch.arange(4))
    return TrainingWindows(read_layout(root).cases, plan, augmenter, False, cache_bytes, Store(folder))


def samples(dataset):
    np.random.seed(0)
    return [dataset[number % 3] for number in range(12)]


@pytest.mark.parametrize(
    "plan",
    [
        PLAN,
        replace(PLAN, label_ids=[], class_names=[], target_scales=[100.0]),
        replace(PLAN, label_ids=[0, 7], ignore_id=300),
    ],
)
@pytest.mark.parametrize("cache_bytes", [0, 2**30])
def test_stored_cases_give_the_samples_of_fresh_ones(root, tmp_path, plan, cache_bytes):
    stored = windows(root, tmp_path / "store", plan, cache_bytes)
    fresh = windows(root, tmp_path / "unused", plan)
    fresh._stored = fresh._prepare
    torch.testing.assert_close(samples(stored), samples(fresh), rtol=0, atol=0)


def test_a_case_is_prepared_once_for_its_content_and_plan(root, tmp_path, reads):
    def prepared(root, plan=PLAN):
        reads.clear()
        dataset = windows(root, tmp_path / "store", plan)
        dataset.fill_store(workers=2)
        samples(dataset)
        return sorted(reads)

    assert prepared(root) == ["case_0", "case_1", "case_2"]
    assert prepared(root) == prepared(shutil.copytree(root, tmp_path / "moved")) == []
    save(root / "labelsTr/case_1.nii.gz", phantom(9)[1])
    assert prepared(root) == ["case_1"]
    assert len(prepared(root, replace(PLAN, spacing=[2.0] * 3))) == 3


def test_what_was_cut_short_is_prepared_again(root, tmp_path, reads):
    expected = samples(windows(root, tmp_path / "store"))
    cut, abandoned, _ = sorted((tmp_path / "store/cases").iterdir())
    os.truncate(cut / "image.npy", 500)
    os.utime(abandoned.rename(abandoned.with_name(f".partial.1.{abandoned.name}")), (0, 0))
    reads.clear()
    again = windows(root, tmp_path / "store")
    again.fill_store(workers=1)
    assert len(reads) == 2 and len(list((tmp_path / "store/cases").iterdir())) == 3
    torch.testing.assert_close(samples(again), expected, rtol=0, atol=0)


def test_a_folder_that_cannot_be_written_names_the_key(root):
    with pytest.raises(RunFailed, match=r"task\.cache_dir"):
        windows(root, root / "dataset.json").fill_store(workers=1)
