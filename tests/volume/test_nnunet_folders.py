"""Data sets as labs keep them: each trains rightly, or is refused with all of its faults."""

import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import torch
from torch.nn import functional

import engines
from data.formats.decathlon import Case
from data.formats.scans import Grid, read_grid, read_image, write_segments, write_volume
from data.volume.sides import left_right_pairs
from engines import Engine, UserError
from engines.errors import InputError
from funcs.volume.losses import LossSettings, label_terms
from tests.volume.scans import labels_on, load, phantom, planned, save, train, write_dataset

AFFINE = np.diag([2.0, 2, 2, 1])


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path / "data")


def describe(root, **entries):
    (root / "dataset.json").write_text(json.dumps(json.loads((root / "dataset.json").read_text()) | entries))


def moved(millimetres):
    return nibabel.affines.from_matvec(AFFINE[:3, :3], [millimetres, 0, 0])


def test_every_fault_is_listed_at_once(tmp_path):
    root = write_dataset(tmp_path / "data", count=9, channels=2)
    planned(root)  # so that the sound cases are remembered
    (root / "splits.json").write_text(json.dumps({"train": [0, 1, 2, 3, 4, 5], "val": [6, 7]}))
    describe(root, numTraining=9)
    save(root / "labelsTr/case_0.nii.gz", phantom(0)[1], moved(12))
    nibabel.Nifti1Image(phantom(1)[1], None).to_filename(root / "labelsTr/case_1.nii.gz")
    (root / "imagesTr/case_2_0001.nii.gz").rename(root / "imagesTr/case_2_0003.nii.gz")
    (root / "imagesTr/case_3_0001.nii.gz").unlink()
    (root / "imagesTr/case_4_0000.nii.gz").unlink()
    save(root / "labelsTr/case_6.nii.gz", phantom(6)[1].clip(max=255))
    (root / "labelsTr/case_7.nii.gz").unlink()
    (root / "imagesTr/case_8_0001.nii.gz").unlink()
    (root / "imagesTr/case_8_0000.nii.gz").rename(root / "imagesTr/case_8_0000.npy")
    with pytest.raises(InputError, match="has 9 faults") as caught:
        planned(root)
    for fault in (
        "case_0.nii.gz has the shape of its scan, but its header puts it up to 12 mm away",
        "case_1.nii.gz has the shape of its scan",
        "has the channels [0, 3]",
        "case_3_0000.nii.gz has 1 channels or frames, but dataset.json lists 2",
        "Restore case_4_0000",
        "case_6.nii.gz has the label ids [255], which dataset.json lacks",
        "no label file named case_7",
        "case_8_0000.npy has labels, but is in a format that cannot be read",
        "numTraining is 9, but there are 8",
    ):
        assert fault in str(caught.value)


def test_labels_with_a_wrong_header_can_be_laid_by_their_voxels(root):
    save(root / "labelsTr/case_0.nii.gz", phantom(0)[1], moved(12))
    classes = (
        planned(root, "task.label_placement=voxels", "task.fold=all").training_sets()["train"].prepared(0)[1].classes
    )
    np.testing.assert_array_equal(np.take([0, 7, 300], classes), phantom(0)[1][::-1, ::-1].T)


def test_formats_mix_and_what_is_left_out_is_counted(root):
    for name, ending in (("imagesTr/case_1_0000", ".nrrd"), ("labelsTr/case_2", ".mha")):
        volume = read_image(root / f"{name}.nii.gz")
        write_volume(root / f"{name}{ending}", volume.array[0], volume.grid)
        (root / f"{name}.nii.gz").unlink()
    save(root / "labelsTr/orphan.nii.gz", phantom()[1])
    (root / "imagesTr/scan.png").touch()
    text = planned(root, "task.fold=all").describe_data()
    assert "5 case(s) in train." in text and "core (300)" in text
    assert "1 .png file(s)" in text and "1 volume(s) that belong to no case, such as labelsTr/orphan.nii.gz" in text


def test_each_channel_is_normalised_as_its_name_says(tmp_path):
    root = write_dataset(tmp_path / "data", count=2, channels=3)
    describe(root, channel_names={"0": "noNorm", "1": "rescale_to_0_1", "2": "T2"})
    placed, source = planned(root, "task.fold=all").training_sets()["train"].prepared(0)
    image = phantom(0)[0][::-1, ::-1].T
    expected = [image, (image - image.min()) / np.ptp(image), (image - image.mean()) / image.std()]
    np.testing.assert_allclose(placed.standardise(source.image), expected, atol=1e-3)


def test_segments_are_matched_by_name_whatever_their_order(root):
    (root / "dataset.json").unlink()
    for number in range(5):
        (root / f"labelsTr/case_{number}.nii.gz").unlink()
        ids, (shell, core) = phantom(number)[1], (2, 1) if number % 2 else (1, 2)
        drawn, names = shell * (ids == 7) + core * (ids == 300), {shell: "Shell", core: "Core"}
        write_segments(root / f"labelsTr/case_{number}.seg.nrrd", drawn, Grid(ids.shape, AFFINE), names)
    task = planned(root, "task.fold=all")
    assert task.plan.class_names == ["background", "Shell", "Core"]
    classes = task.training_sets()["train"].prepared(1)[1].classes
    np.testing.assert_array_equal(np.take([0, 7, 300], classes), phantom(1)[1][::-1, ::-1].T)


def test_regions_are_learnt_from_partly_labelled_scans(root, tmp_path):
    describe(
        root, labels={"background": 0, "whole": [7, 300], "core": 300, "ignore": 301}, regions_class_order=[7, 300]
    )
    for number in range(5):
        ids = phantom(number)[1]
        ids[:, np.arange(18) % 3 > 0] = 301  # as background, these would outvote the labelled slices
        save(root / f"labelsTr/case_{number}.nii.gz", ids)
    train(
        tmp_path / "run", f"task.root={root}", "train.max_steps=80", "optimizer.lr=0.03", "task.augment.mirror_axes=[x]"
    )
    scores = Engine(None, "eval", run_dir=tmp_path / "run").eval()["val"]
    assert scores["dice"] > 0.85 and "7+300" in str(scores["per_class"])
    line = engines.load(tmp_path / "run").predict(root / "imagesTr/case_0_0000.nii.gz", tmp_path / "out")
    labels = load(tmp_path / "out" / line["outputs"]["labels"])
    assert (labels == phantom(0)[1]).mean() > 0.96
    assert line["volumes_ml"] == pytest.approx(
        {"whole": (labels > 0).sum() * 0.008, "core": (labels == 300).sum() * 0.008}
    )


@pytest.mark.parametrize("regions", [[], [[1, 2], [2]]])
def test_the_loss_is_that_of_the_labelled_voxels_alone(regions):
    torch.manual_seed(0)
    logits, classes = torch.randn(1, 3, 4, 5, 6), torch.randint(4, (1, 4, 5, 6))
    terms = label_terms(logits, classes, LossSettings(mse=1), regions, ignores=True)
    kept, truth = logits.movedim(1, -1)[classes < 3], classes[classes < 3]
    p, y = kept.softmax(1), functional.one_hot(truth, 3)
    sums = [(p[:, region].sum(1), y[:, region].sum(1)) for region in regions or [[1], [2]]]
    dice = 1 - sum(2 * (a * b).sum() / (a + b).sum() for a, b in sums) / 2
    expected = {
        "cross_entropy": functional.cross_entropy(kept, truth),
        "dice": dice,
        "mse": (p - y).square().sum(1).mean(),
    }
    torch.testing.assert_close(terms, expected)
    unlabelled = label_terms(logits, torch.full_like(classes, 3), LossSettings(mse=1), regions, ignores=True)
    assert sum(unlabelled.values()) == 0


def test_mirroring_needs_left_and_right_paired(root):
    names = ["kidney_left", "Right-Putamen", "kidney_right", "Left-Putamen", "LungL", "LungR", "cleft", "left_atrium"]
    assert left_right_pairs(dict(enumerate(names, 1))) == [[1, 3], [4, 2], [5, 6]]
    describe(root, labels={"background": 0, "lung_left": 7, "lung_right": 300})
    with pytest.raises(UserError, match=r"left_right_labels=\[\[7,300\]\]"):
        planned(root, "task.augment.mirror_axes=[x]")
    for remedy in ("left_right_labels=[[7,300]]", "allow_unpaired_sides=true", "mirror_axes=[y]"):
        planned(root, "task.augment.mirror_axes=[x]", f"task.augment.{remedy}")


@pytest.mark.parametrize("step", [1, 0.75])
def test_labels_end_where_the_scan_does(tmp_path, step):
    image, ids = phantom()
    case = Case("a", (save(tmp_path / "slab.nii", image[8:12], moved(16)),), save(tmp_path / "all.nii", ids))
    wider = replace(read_grid(case.label), affine=AFFINE * [step, 1, 1, 1])
    labelled = np.flatnonzero(labels_on(wider, case).any((1, 2)))
    assert labelled.tolist() == [n for n in range(22) if 7.5 <= n * step <= 11.5]


def test_a_single_slice_is_warped_within_its_plane(root):
    for number in range(5):
        for name, array in zip(("imagesTr/case_{}_0000", "labelsTr/case_{}"), phantom(number), strict=True):
            save(root / f"{name.format(number)}.nii.gz", array[:, :, 8])
    overrides = ["task.plan.patch=null", "task.augment.skip_warp=0", "task.augment.rotation=0.5", "task.fold=all"]
    dataset = planned(root, *overrides).training_sets()["train"]
    np.random.seed(0)
    areas = [int((dataset[0]["target"] > 0).sum()) for _ in range(40)]
    assert len(set(areas)) > 5 and min(areas) > 0.6 * (phantom(0)[1][:, :, 8] > 0).sum()
