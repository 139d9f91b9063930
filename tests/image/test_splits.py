"""What is held out shares no patient and no picture with training, and stays held out."""

import shutil

import datasets
import numpy as np
import pytest
from PIL import Image

import engines
from tests.support.rasters import write_raster

QUICK = ["train.max_steps=1", "log.trackers=[]", "task.widths=[4]"]


def trained(preset, run_dir, *overrides):
    engine = engines.Engine(preset, overrides=[*QUICK, *overrides], run_dir=run_dir)
    engine.train()
    return engine.task


def names(dataset):
    return {dataset.sample_name(index) for index in range(len(dataset))}


def sides(task):
    return names(next(iter(task.streams().values())).dataset), names(task.eval_sets()["val"].dataset)


@pytest.mark.parametrize("link", ["copies", "column", "pattern", "copies in a dataset", "column in a dataset"])
def test_a_patients_pictures_stay_on_one_side(tmp_path, link):
    rows = [(f"p{patient}_{shot}.png", patient, patient % 2) for patient in range(10) for shot in range(3)]
    (root := tmp_path / "data").mkdir()
    for number, (name, patient, _) in enumerate(rows):
        Image.new("L", (9, 9), patient if "copies" in link else number).save(root / name)
    table = {"image": [row[0] for row in rows], "label": [row[2] for row in rows]}
    table |= {"Patient ID": [row[1] for row in rows]} if "column" in link else {}
    if "dataset" in link:
        images = {"image": [str(root / name) for name in table["image"]]}
        datasets.Dataset.from_dict(table | images).cast_column("image", datasets.Image()).save_to_disk(
            tmp_path / "rows"
        )
        keys = [f"task.dataset={tmp_path / 'rows'}"]
    else:
        (root / "labels.csv").write_text(
            "\n".join(",".join(map(str, row)) for row in [table, *zip(*table.values(), strict=True)])
        )
        keys = [f"task.root={root}", *["task.group_pattern=^(p[0-9]+)_"] * (link == "pattern")]
    found = sides(trained("image/smoke", tmp_path / "run", *keys))
    train, val = ({int(name) // 3 if "dataset" in link else int(name[1]) for name in side} for side in found)
    assert (len(train), len(val), len(train | val)) == (8, 2, 10)


def test_a_new_photo_moves_no_old_one_and_a_corrected_mask_is_other_data(tmp_path):
    def save(name, value):
        for kind, pixels in (("images", np.full((8, 8), value)), ("masks", np.eye(8) * (value > 0))):
            (tmp_path / "data" / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "data" / kind / name)

    for number in range(20):
        save(f"p{number}.bmp", number + 1)
    run = "segmentation/smoke", tmp_path / "run", f"task.root={tmp_path / 'data'}"
    train, val = sides(trained(*run))
    assert (len(train), len(val)) == (18, 2)
    mask = tmp_path / "data" / min(train).replace("images", "masks")
    Image.fromarray(1 - np.asarray(Image.open(mask))).save(mask)
    with pytest.raises(engines.UserError, match="data 'crops'"):
        trained(*run, "train.max_steps=2")
    save("a_new_one.bmp", 99)
    engine = engines.Engine(None, "eval", run_dir=tmp_path / "run")
    engine.eval()
    assert sides(engine.task) == (train | {"images/a_new_one.bmp"}, val)


def test_one_orthophoto_is_validated_on_labelled_regions_of_its_own(tmp_path):
    rng = np.random.default_rng(0)
    mask = rng.integers(0, 2, (1, 256, 256), np.uint8)
    mask[:, 64:] = 255
    write_raster(tmp_path / "data/images/a.tif", rng.integers(0, 255, (3, 256, 256), np.uint8))
    write_raster(tmp_path / "data/masks/a.tif", mask)
    for kind in ("images", "masks"):
        shutil.copy(tmp_path / f"data/{kind}/a.tif", tmp_path / f"data/{kind}/copy.tif")
    train, val = sides(trained("segmentation/smoke", tmp_path / "run", f"task.root={tmp_path / 'data'}"))
    train, val = ({name.partition(" at ")[2] for name in side} for side in (train, val))
    assert len(val) == 1 and sorted([*train, *val]) == sorted(f"x={x} y=0" for x in range(0, 256, 64))


def test_given_splits_share_no_picture_and_no_named_group(tmp_path):
    for name, value in {
        "train/a/p1_0": 1,
        "train/a/p2_0": 2,
        "train/b/p3_0": 3,
        "val/a/p4_0": 2,
        "val/b/p3_1": 4,
    }.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), value).save(tmp_path / "data" / f"{name}.png")
    root = f"task.root={tmp_path / 'data'}"
    assert sides(trained("image/smoke", tmp_path / "run", root))[0] == {"train/a/p1_0.png", "train/b/p3_0.png"}
    with pytest.raises(engines.UserError, match="such as p3, are in both train and val"):
        trained("image/smoke", tmp_path / "other", root, "task.group_pattern=p[0-9]")
