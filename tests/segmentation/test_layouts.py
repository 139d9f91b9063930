"""Datasets as people keep them: each gives the clean layout's splits and masks, or a message naming the cause."""

import json

import numpy as np
import pytest
from PIL import Image

from data.segmentation.folders import read_layout
from data.segmentation.masks import MaskCoding
from data.split_names import SplitChoice
from engines import Engine, load_config
from engines.errors import InputError

PHOTOS = {"train": ["a", "b"], "val": ["c"], "test": ["d"]}
PLAIN = ("train", "val", "test")


def touch(path, shade=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 6), shade).save(path)


def stems(layout):
    return {split: [pair.photo.stem for pair in pairs] for split, pairs in layout.pairs.items()}


def write_masked(root, photos, masks, names):
    for name, members in zip(names, PHOTOS.values(), strict=True):
        for stem in members:
            touch(root / photos.format(name) / f"{stem}.jpg")
            touch(root / masks.format(name) / f"{stem}.png")


@pytest.mark.parametrize(
    ("photos", "masks", "names"),
    [
        ("{}/images", "{}/masks", ("Train Data", "dev", "Testing")),
        ("{}/Images", "{}/Masks", ("training_set", "validation_set", "test_set")),
        ("data/images/{}", "data/masks/{}", ("train2017", "val2017", "test2017")),
        ("{}/images", "{}/masks", ("seg_train", "seg_val", "seg_test")),
        ("{}/images", "{}/masks", ("roads_train", "roads_val", "roads_test")),
        ("{}_images", "{}_masks", PLAIN),
        ("images-{}", "masks-{}", PLAIN),
        ("{}", "{}_masks", PLAIN),
        ("images/{}/train", "masks/{}/train", PLAIN),  # a folder of photos of trains, inside each split
    ],
)
def test_splits_as_people_name_them(tmp_path, photos, masks, names):
    write_masked(tmp_path, photos, masks, names)
    layout = read_layout(tmp_path, "images", "masks")
    assert stems(layout) == PHOTOS and not layout.left_out
    assert all(pair.mask.name == f"{pair.photo.stem}.png" for pairs in layout.pairs.values() for pair in pairs)


def test_masks_may_lie_beside_their_photos(tmp_path):
    for name in ("a.jpg", "a_m.png", "b.jpg"):
        touch(tmp_path / "data" / name)
    assert stems(read_layout(tmp_path, "data", "data", "_m"))["train"] == ["a"]


def test_two_validation_folders_are_refused_and_the_other_never_trains(tmp_path):
    write_masked(tmp_path, "{}/images", "{}/masks", ("train", "val", "valid"))
    with pytest.raises(InputError, match=r"task\.splits\.val="):
        read_layout(tmp_path, "images", "masks")
    layout = read_layout(tmp_path, "images", "masks", choice=SplitChoice(val="val"))
    assert stems(layout) == PHOTOS | {"test": []} and layout.left_out.counts == {"photo(s) in no split": 1}
    with pytest.raises(InputError, match="has no 'vall'"):
        read_layout(tmp_path, "images", "masks", choice=SplitChoice(val="vall"))


def test_everything_left_out_is_counted_and_other_folder_names_are_shown(tmp_path):
    write_masked(tmp_path, "{}/images", "{}/masks", PLAIN)
    for name in ("test/images/e.jpg", "val/masks/f.png", "more/g.jpg"):
        touch(tmp_path / name)
    (tmp_path / "train/images/h.cr2").touch()
    (tmp_path / "train/images/i").symlink_to("gone")
    reasons = ("photo(s) with no mask", "mask(s) with no photo", "other picture(s)", ".cr2 file(s)", "dead link(s)")
    assert read_layout(tmp_path, "images", "masks").left_out.counts == dict.fromkeys(reasons, 1)
    with pytest.raises(InputError, match=r"folders named images, masks, more.*task\.masks"):
        read_layout(tmp_path, "images", "labels")


# A lawn over the left six columns, a small dog on it, and a box with no outline.
LAWN, DOG = [[0, 0, 6, 0, 6, 6, 0, 6]], {"size": [6, 8], "counts": [7, 2, 4, 2, 33]}
DRAWN = [[1] * 6 + [0, 255], [1, 2, 2, 1, 1, 1, 0, 255], [1, 2, 2, 1, 1, 1, 0, 0], *[[1] * 6 + [0, 0]] * 3]


def write_coco(path, names, dog=DOG, ids=(3, 7)):
    shapes = [{"category_id": ids[1], "segmentation": dog}, {"category_id": ids[0], "segmentation": LAWN}]
    shapes.append({"category_id": ids[1], "segmentation": [], "bbox": [7, 0, 1, 2]})
    stated = {
        "images": [{"id": i, "file_name": name, "width": 8, "height": 6} for i, name in enumerate(names)],
        "annotations": [shape | {"image_id": i} for i in range(len(names)) for shape in shapes],
        "categories": [{"id": 0, "name": "unused"}, {"id": ids[0], "name": "lawn"}, {"id": ids[1], "name": "dog"}],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(stated))


@pytest.mark.parametrize(
    ("photos", "listing", "file_name", "names"),
    [
        ("{}", "{}/_annotations.coco.json", "{}.jpg", ("train", "valid", "test")),  # Roboflow
        ("{}2017", "annotations/instances_{}2017.json", "{}.jpg", PLAIN),  # COCO
        ("images/{}", "annotations/instances_{}.json", "{}.jpg", ("Train", "Validation", "Test")),  # CVAT
        ("images", "{}.json", "C:\\upload\\1\\{}.JPG", PLAIN),
    ],
)
def test_coco_exports(tmp_path, photos, listing, file_name, names):
    for name, members in zip(names, PHOTOS.values(), strict=True):
        listed = [file_name.format(stem) for stem in members]
        write_coco(tmp_path / listing.format(name), listed, ids=(3, 7) if name != names[2] else (9, 2))
        for stem in members:
            touch(tmp_path / photos.format(name) / f"{stem}.jpg")
    layout = read_layout(tmp_path, "images", "masks")
    assert stems(layout) == PHOTOS and sorted(layout.categories) == ["dog", "lawn"]
    coding = MaskCoding(3, class_names=["background", "lawn", "dog"], background="background")
    assert [coding.read(pair.mask).tolist() for pairs in layout.pairs.values() for pair in pairs] == [DRAWN] * 4


def test_namesakes_are_told_apart_by_their_split(tmp_path):
    for split in ("train", "val"):
        touch(tmp_path / split / "a.jpg")
        write_coco(tmp_path / f"{split}.json", ["a.jpg", "gone.jpg"], dog={"size": [6, 8], "counts": "7240m0"})
    layout = read_layout(tmp_path, "images", "masks")
    assert [layout.pairs[split][0].photo.parent.name for split in ("train", "val")] == ["train", "val"]
    assert "1 missing photo(s) listed in val.json" in str(layout.left_out)
    drawn = MaskCoding(2, class_names=["lawn", "dog"]).read(layout.pairs["val"][0].mask)
    assert drawn.tolist() == (np.uint8(DRAWN) - (np.uint8(DRAWN) != 255)).tolist()  # no background: 0 wraps to 255


@pytest.mark.parametrize(
    ("dog", "message"),
    [
        ({"size": [8, 6], "counts": [48]}, "its size is"),
        ({"size": [6, 8], "counts": [7, 2]}, "do not add up"),
        ([[0, 0, 1, 1e9, 2, 2]], "near the photo"),
    ],
)
def test_malformed_shapes_are_named(tmp_path, dog, message):
    touch(tmp_path / "a.jpg")
    write_coco(tmp_path / "labels.json", ["a.jpg"], dog)
    (pair,) = read_layout(tmp_path, "images", "masks").pairs["train"]
    with pytest.raises(InputError, match=rf"a\.jpg in .*labels\.json.*{message}"):
        MaskCoding(2, class_names=["lawn", "dog"]).read(pair.mask)


def test_training_on_coco_says_what_it_understood(tmp_path):
    names = [f"{index}.jpg" for index in range(5)]
    for shade, name in enumerate(names):
        touch(tmp_path / "data/images" / name, shade * 40)
    for name in ("instances", "keypoints"):
        write_coco(tmp_path / f"data/{name}.json", names)
    settings = [f"task.root={tmp_path / 'data'}", "task.class_names=[]", "task.class_balance=1", "train.max_steps=1"]
    with pytest.raises(InputError, match=r"listed twice.*task\.annotations"):
        read_layout(tmp_path / "data", "images", "masks")
    config = load_config("segmentation/smoke", [*settings, "task.annotations=inst*.json"])
    engine = Engine(config, "train", run_dir=tmp_path / "run")
    engine.train()
    assert engine.task.facts["class_names"] == ["background", "lawn", "dog"]
    assert engine.task.facts["class_weights"] == pytest.approx(46 / 3 / np.array([10, 32, 4]), abs=1e-4)
    said = engine.task.describe_data()
    assert "4 photos with COCO annotations in train" in said and "5 object(s) with a box but no outline" in said
