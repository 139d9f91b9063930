import json

import pytest

from data.formats.decathlon import read_layout, read_splits
from engines.errors import InputError


def make(root, *files, **json_files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    for name, content in json_files.items():
        (root / f"{name}.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return root


def numbered(count):
    return [f"{folder}/liver_{number:03}.nii.gz" for number in range(count) for folder in ("imagesTr", "labelsTr")]


def names(cases):
    return [case.name for case in cases]


def test_a_decathlon_folder(tmp_path):
    training = [
        {"image": f"./imagesTr/liver_00{n}.nii.gz", "label": f".\\labelsTr\\liver_00{n}.nii.gz"} for n in (1, 0)
    ]
    description = {"modality": {"0": "CT"}, "labels": {"0": "background", "2": "liver"}, "training": training}
    layout = read_layout(make(tmp_path, *numbered(3), "imagesTr/._liver_000.nii.gz", dataset=description))
    assert names(layout.cases) == ["liver_000", "liver_001"]
    assert layout.cases[1].label == tmp_path / "labelsTr/liver_001.nii.gz"
    assert (layout.description.channel_names, layout.description.class_names) == (["CT"], {0: "background", 2: "liver"})


def test_an_nnunet_folder(tmp_path):
    files = ["imagesTr/a_0001.nii", "imagesTr/a_0000.nii", "labelsTr/a.nii", "imagesTs/b_0000.nii", "labelsTs/b.nii"]
    description = {"channel_names": {"1": "T2", "0": "T1"}, "labels": {"background": 0, "tumour": 4}}
    layout = read_layout(make(tmp_path, *files, dataset=description))
    assert [path.name for path in layout.cases[0].images] == ["a_0000.nii", "a_0001.nii"]
    assert (layout.description.channel_names, layout.description.class_names[4]) == (["T1", "T2"], "tumour")
    assert names(read_splits(layout).cases["test"]) == ["b"]


def test_cases_numbered_like_channels_stay_apart_when_each_has_labels(tmp_path):
    make(tmp_path, *(f"{folder}/ct_000{n}.nii" for folder in ("imagesTr", "labelsTr") for n in (0, 1)))
    assert names(read_layout(tmp_path).cases) == ["ct_0000", "ct_0001"]


def test_splits_by_number_name_or_file(tmp_path):
    splits = {
        "note": "x",
        "train": [0, "001"],
        "val": ["liver_002"],
        "test": ["liver_003.nii.gz"],
        "val_pairs": [[2, 0]],
    }
    found = read_splits(read_layout(make(tmp_path, *numbered(5), splits=splits)))
    assert [names(cases) for cases in found.cases.values()] == [
        ["liver_000", "liver_001"],
        ["liver_002"],
        ["liver_003"],
    ]
    assert names(found.pairs["val"][0]) == ["liver_002", "liver_000"]


def test_folds_share_out_everything_but_the_test_cases(tmp_path):
    layout = read_layout(make(tmp_path, *numbered(12), splits={"test": [10, 11]}))
    folds = [read_splits(layout, fold, 3).cases for fold in range(3)]
    assert sorted(name for fold in folds for name in names(fold["val"])) == names(layout.cases[:10])
    assert all(sorted(names(fold["train"] + fold["val"])) == names(layout.cases[:10]) for fold in folds)


def test_nnunets_own_folds(tmp_path):
    layout = read_layout(make(tmp_path, *numbered(2), splits_final=[{"train": [n], "val": [1 - n]} for n in (0, 1)]))
    assert names(read_splits(layout, 1).cases["val"]) == ["liver_000"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"splits": {"train": [0, 1], "test": [1]}}, "liver_001 in train and again in test"),
        ({"splits": {"train": [9]}}, "case 9, which matches 0"),
        ({"splits": {"train": [0], "spare": [1]}}, "'spare' does not fit"),
        ({"dataset": {"labels": {"background": 0, "whole": [0, 2]}}}, "holds the background"),
        ({"dataset": {"labels": {"whole": [1, 2], "core": 2}, "regions_class_order": [1]}}, "one for each"),
        ({"dataset": {"labels": {"whole": [1, 2], "core": 2}, "regions_class_order": [2, 1]}}, "paints 'core'"),
        ({"dataset": {"training": [{"image": "imagesTr/gone.nii.gz"}]}}, "gone.nii.gz, which does not exist"),
        ({"dataset": {"labels": {"background": 0, "liver": -1}}}, "out of range"),
        ({"dataset": {"labels": {"liver": float("inf")}}}, "not a dataset description"),
        ({"dataset": []}, "not a dataset description"),
    ],
)
def test_mistakes_are_named(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        read_splits(read_layout(make(tmp_path, *numbered(2), **files)))
