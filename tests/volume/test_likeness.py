"""The record of the training scans: it refuses what is grossly unlike them, with the cause, and nothing else."""

import json
from dataclasses import asdict, replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from data.formats.scans import Grid, Reorientation, read_image, read_labels
from data.volume.likeness import TrainingRecord
from data.volume.matching import best_place, detail, refined
from data.volume.thumbnails import Thumbnail


@cache
def thumbnail(path, is_labels=False):
    volume = read_labels(path) if is_labels else read_image(path)
    return Thumbnail.of((volume.array > 0)[None] if is_labels else volume.array, volume.grid)


@cache
def record(*pairs, mirror_axes=()):
    scans, labels = [thumbnail(scan) for scan, _ in pairs], [thumbnail(ids, True) for _, ids in pairs]
    return TrainingRecord(**json.loads(json.dumps(asdict(TrainingRecord.of(scans, labels, mirror_axes)))))


@pytest.fixture
def crops(shared_data):
    paths = sorted((shared_data / "hippocampus/imagesTr").glob("*.nii.gz"))
    return [(path, path.parents[1] / "labelsTr" / path.name) for path in paths]


@pytest.fixture
def template(shared_data):
    return record(tuple(shared_data / f"volume/mni_head_2mm/{name}.nii.gz" for name in ("t1", "tissue")))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda one: replace(one, values=one.values.max() - one.values), "contrast inverted"),
        (lambda one: replace(one, axes=one.axes / 2), "times the size"),
        (lambda one: replace(one, axes=one.axes * 3), "no training scan more than"),
        (lambda one: replace(one, axes=one.axes / 1000), "no training scan less than"),
        (lambda one: replace(one, values=one.values[:, ::-1, ::-1]), "lies another way"),
        (lambda one: replace(one, values=np.random.default_rng(0).random(one.values.shape, "f4")), "does not show"),
        (lambda one: replace(one, values=one.unit() * 1500 - 1000), "as a CT has"),
    ],
)
def test_each_mistake_is_named(crops, change, cause):
    assert cause in record(*crops[:8]).mismatch(change(thumbnail(crops[100][0])), [False])


def test_unseen_crops_pass_and_their_mirror_images_if_training_had_those(crops):
    assert [record(*crops[:8]).mismatch(thumbnail(path), [False]) for path, _ in crops[100::20]] == [None] * 7
    mirrored = replace(one := thumbnail(crops[100][0]), values=one.values[..., ::-1])
    assert "mirrored" in record(*crops[:8]).mismatch(mirrored, [False])
    assert record(*crops[:8], mirror_axes=(2,)).mismatch(mirrored, [False]) is None


def test_one_template_admits_real_heads_and_points_another_contrast_to_registration(template, shared_data):
    for name in ("volume/ixi/images/IXI526", "clinic/two_contrasts/t1", "volume/awkward/oblique_slope_MR_Gd"):
        assert template.mismatch(thumbnail(shared_data / f"{name}.nii.gz"), [False]) is None
    for name in ("volume/mni_head_2mm/t2", "clinic/two_contrasts/pd"):
        assert "deform/pair" in template.mismatch(thumbnail(shared_data / f"{name}.nii.gz"), [False])


def test_a_ct_model_admits_another_persons_slab_and_no_mr(shared_data):
    folder = shared_data / "clinic/abdomen"
    seen = record((folder / "ct.nii.gz", folder / "ct_labels.nii.gz"))
    assert seen.mismatch(thumbnail(folder / "ct_slab.nii.gz"), [True]) is None
    assert "Hounsfield" in seen.mismatch(thumbnail(folder / "mr_slab.nii.gz"), [True])


def test_a_known_shift_and_stretch_are_found():
    scan = detail(ndimage.gaussian_filter(np.random.default_rng(0).random((1, 30, 28, 26), "f4"), [0, 1.5, 1.5, 1.5]))
    truth = np.array([[1.08, 0.05, 0, 7], [-0.05, 0.95, 0, 3], [0, 0, 1, 9], [0, 0, 0, 1]])
    part = ndimage.affine_transform(scan[0], truth, output_shape=(14, 16, 12))
    pattern = np.stack([part, np.ones_like(part)])
    found = refined(scan, pattern, best_place(scan, pattern))
    assert found.score > 0.98
    np.testing.assert_allclose(found.to_scan, truth, atol=0.1)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    shape=st.tuples(*[st.sampled_from([1, 2, 7, 20])] * 3).filter(lambda shape: max(shape) > 1),
    spacing=st.tuples(*[st.sampled_from([0.01, 1, 5])] * 3),
    counts=st.tuples(st.integers(1, 2), st.integers(1, 3)),
    codes=st.sampled_from(["RAS", "ILA", "PSR"]),
)
def test_no_training_scan_is_refused_however_it_is_stored(shape, spacing, counts, codes):
    grid, rng = Grid(shape, np.diag([*spacing, 1.0])), np.random.default_rng(0)
    arrays = rng.random((counts[1], counts[0], *shape), "f4") ** 3
    labels = [Thumbnail.of(array[:1] > 0.2, grid) for array in arrays]
    seen = TrainingRecord.of([Thumbnail.from_json(Thumbnail.of(one, grid).to_json()) for one in arrays], labels)
    turn = Reorientation(grid, codes)
    assert seen.mismatch(Thumbnail.of(turn.apply(arrays[-1]), turn.grid), [False] * counts[0]) is None
