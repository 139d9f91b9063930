import pytest

from data.file_lists import LeftOut, describe_dataset, find_files
from data.split_names import SplitChoice, find_splits, split_named
from engines.errors import InputError

NAMES = {
    "train": ["Train Data", "training_set", "seg_train", "train_images", "TRAIN", "TrainSet", "trainset", "train2017"],
    "val": ["valid", "Validation", "dev", "eval", "val_v2"],
    "test": ["Testing", "test-set", "seg_test"],
    None: ["train_station", "trainers", "contest", "test_01", "train_test", "trainval", "images", "test猫", ""],
}


@pytest.mark.parametrize("split", NAMES)
def test_splits_as_people_name_them(split):
    assert [name for name in NAMES[split] if split_named(name) != split] == []


def test_siblings_settle_what_one_name_does_not():
    assert find_splits(["cars_test", "cars_train", "notes"], "d") == {"train": "cars_train", "test": "cars_test"}
    assert find_splits(["train", "test1"], "d") == {"train": "train", "test": "test1"}
    assert find_splits(["test_tube", "train_station", "test_1", "test_2"], "d") == {}


def test_rival_names_are_refused_until_one_is_chosen():
    names = ["train", "val", "valid"]
    with pytest.raises(InputError, match=r"val and valid.*task\.splits\.val="):
        find_splits(names, "d", SplitChoice())
    assert find_splits(names, "d", SplitChoice(val="valid")) == {"train": "train", "val": "valid"}
    assert find_splits(names, "d", SplitChoice(test="valid")) == {"train": "train", "val": "val", "test": "valid"}
    with pytest.raises(InputError, match="has no 'dev'"):
        find_splits(names, "d", SplitChoice(val="dev"))


def test_every_file_is_found_or_counted(tmp_path):
    (tmp_path / "dog").mkdir()
    for name in ("dog/1.PNG", "dog/2.png", "a.nii.gz", "b.MP4", "c.mp4", "README.md", ".DS_Store"):
        (tmp_path / name).touch()
    for link, target in {"best": "dog", "gone": "unmounted", "circle": "."}.items():
        (tmp_path / link).symlink_to(target)
    left_out = LeftOut(tmp_path)
    assert find_files(tmp_path, [".png"], left_out) == [tmp_path / "dog/1.PNG", tmp_path / "dog/2.png"]
    assert describe_dataset("d", {"train": 2}, "photos", {"dog": 2}, left_out).splitlines() == [
        "d: 2 photos in train.",
        "1 classes: dog (2).",
        "Left out: 2 .mp4 file(s), such as b.MP4; 2 file(s) met a second time through a link, such as best/1.PNG; "
        "1 .nii.gz file(s), such as a.nii.gz; 1 dead link(s), such as gone.",
    ]
    assert len(find_files(tmp_path, [".png"], each_folder_once=False)) == 4
    assert find_files(tmp_path / "missing", [".png"]) == []
