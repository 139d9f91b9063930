"""A run's record of its data: no split drifts or leaks, no changed file passes, and no file of the user's is lost."""

import json
import shutil

import numpy as np
import pytest

from data.formats.scans import Reorientation, read_image, write_volume
from engines import Engine, UserError
from funcs.volume import preview
from tests.volume.dicoms import write_series
from tests.volume.scans import TINY, phantom, planned, save, train, write_dataset


def names(task):
    return {role: [case.name for case in cases] for role, cases in task.cases().items()}


def add_case(root, name, seed):
    for folder, array in zip(("imagesTr", "labelsTr"), phantom(seed), strict=True):
        save(root / folder / f"{name}.nii", array)


def test_the_split_is_stored_and_a_changed_or_trained_on_file_is_refused(tmp_path):
    root, run = tmp_path / "data", tmp_path / "run"
    for number in range(5):
        add_case(root, f"c{number}", number)
    before = names(train(run, f"task.root={root}").task)

    ids = phantom(0)[1]
    ids[0, 0, 0] = 7
    label = root / f"labelsTr/{before['train'][0]}.nii"
    original = label.read_bytes()
    assert save(label, ids).stat().st_size == len(original)
    with pytest.raises(UserError, match="accept_changes"):
        train(run, f"task.root={root}", "train.max_steps=3")
    label.write_bytes(original)

    for number in range(5, 11):
        add_case(root, f"c{number}", number)
    assert names(planned(root))["val"] != before["val"]  # what a new run would draw
    scores = Engine(None, "eval", run_dir=run).eval()["val"]
    assert {row[0] for row in scores["per_case"]["rows"]} == set(before["val"])
    seen = [f"task.val_images={root}/imagesTr/{label.name}", f"task.val_labels={label}"]
    with pytest.raises(UserError, match="one of this model's training scans"):
        Engine(None, "eval", run_dir=run, overrides=seen).eval()


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("sub-{}_ses-{}", []),
        ("patient0{}_frame{}", []),
        ("x{}y{}", [r"task.group_by=x(\d+)"]),
        ("copy", []),
        ("dicom", []),
    ],
)
def test_a_patients_scans_stay_on_one_side(tmp_path, name, overrides):
    root = tmp_path / "data"
    for patient, visit in np.ndindex(4, 3):
        stem = name.format(patient, visit) if "{" in name else f"{patient}_{visit}"
        add_case(root, stem, patient if name == "copy" else 3 * patient + visit)
        if name == "dicom":
            image = read_image(root / f"imagesTr/{stem}.nii")
            write_series(root / f"imagesTr/{stem}", image.array[0], image.grid.affine, PatientID=f"P{patient}")
            (root / f"imagesTr/{stem}.nii").unlink()
    folds = [names(planned(root, *overrides, f"task.fold={n}", "task.folds=2", derive=False)) for n in range(2)]
    everyone = sorted(folds[0]["train"] + folds[0]["val"])
    assert sorted(folds[0]["val"] + folds[1]["val"]) == everyone and len(everyone) == 12
    assert sorted(len(set(everyone[n : n + 3]) & set(folds[0]["val"])) for n in range(0, 12, 3)) == [0, 0, 3, 3]


def test_a_stated_split_that_leaks_is_refused(tmp_path):
    root = tmp_path / "data"
    for seed, name in enumerate(("sub-1_a", "sub-1_b", "sub-2_a")):
        add_case(root, name, seed)
    for folder in ("imagesTr", "labelsTr"):
        volume = read_image(root / folder / "sub-2_a.nii")
        turn = Reorientation(volume.grid, "PIL")
        write_volume(root / folder / "other.mha", turn.apply(volume.array[0]), turn.grid)
    (root / "splits.json").write_text(json.dumps({"train": ["sub-1_a", "sub-2_a"], "val": ["sub-1_b", "other"]}))
    with pytest.raises(UserError, match=r"2 faults(?s:.*)same patient as \S+sub-1_a(?s:.*)same scan as \S+sub-2_a"):
        planned(root)
    with pytest.raises(UserError, match=r"^\S+other.mha is held out"):
        planned(root, "task.group_by=none")


def test_a_key_without_effect_is_refused(tmp_path):
    with pytest.raises(UserError, match="no effect"):
        planned(write_dataset(tmp_path / "data", 2), "task.template_share=0.5")


def test_the_demo_and_the_preview_keep_the_users_files(tmp_path):
    mine = save(tmp_path / "run/template/t1.nii.gz", phantom()[0])
    content = mine.read_bytes()
    with pytest.raises(UserError, match=r"t1\.nii\.gz"):
        Engine("volume/smoke", run_dir=tmp_path / "run").train()
    sheet = shutil.copy(mine, tmp_path / "sheet.png")
    words = ["--config", "volume/decathlon", "--output", str(sheet), "--count", "1", *TINY]
    words.append(f"task.root={write_dataset(tmp_path / 'data', 2)}")
    with pytest.raises(UserError, match="--overwrite"):
        preview.main(words)
    assert mine.read_bytes() == sheet.read_bytes() == content
    preview.main([*words, "--overwrite"])
    assert sheet.read_bytes().startswith(b"\x89PNG")
