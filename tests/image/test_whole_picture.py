"""Under the default augmentation, a label that is true of the file is true of what the network sees."""

import random

import numpy as np
import pytest
from PIL import Image

import engines
from data.image.pictures import Photo
from data.image.transforms import Augmentation, Square
from tests.support.rasters import write_raster


def arrow(rng, label, path):
    pixels = rng.integers(0, 40, (16, 16), "u1")
    for x in range(16):
        pixels[8 - x // 3 : 9 + x // 3, x] = 255
    Image.fromarray(pixels[:, ::-1] if label else pixels).save(path)


def strip(rng, label, path):
    pixels = rng.integers(0, 40, (80, 12), "u1")
    pixels[-9:-2, 3:9] += np.uint8(200 * label)
    Image.fromarray(pixels).save(path)


def hounsfield(rng, label, path):
    pixels = rng.integers(-820, -780, (1, 16, 16), "i2")
    pixels[0, 5:8, 5:8] += 700 * label
    write_raster(path, pixels, place={})


@pytest.mark.parametrize("draw", [arrow, strip, hounsfield])
def test_the_signal_is_learnt(tmp_path, draw):
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        for number in range(16):
            (folder := tmp_path / "data" / split / str(number % 2)).mkdir(parents=True, exist_ok=True)
            draw(rng, number % 2, folder / f"{number}.tif")
    small = ["task.image_size=16", "task.widths=[8,8]", "train.epochs=20", "train.batch_size=8", "optimizer.lr=0.02"]
    quiet = ["train.num_workers=0", "infer.num_workers=0", "log.trackers=[]", "eval.every_epochs=20"]
    overrides = [f"task.root={tmp_path / 'data'}", *small, *quiet]
    assert (
        engines.Engine("image/folder", overrides=overrides, run_dir=tmp_path / "run").train().metrics["val/accuracy"]
        == 1
    )

    pages = [Image.open(tmp_path / f"data/val/{number % 2}/{number}.tif") for number in (0, 1, 3)]
    pages[0].save(tmp_path / "stack.tif", save_all=True, append_images=pages[1:])
    lines = engines.Engine(None, "infer", run_dir=tmp_path / "run").infer(tmp_path / "stack.tif")
    assert [(line["page"], line["label"]) for line in lines] == [(1, "0"), (2, "1"), (3, "1")]


@pytest.mark.parametrize("size", [(200, 40), (40, 200), (64, 64)])
def test_every_view_holds_all_four_corners(size):
    pixels = np.zeros((*size[::-1], 3), np.uint8)
    rows, columns = size[1] // 20, size[0] // 20
    pixels[:rows, :columns, 0] = pixels[:rows, -columns:, 1] = pixels[-rows:, :columns, 2] = pixels[
        -rows:, -columns:
    ] = 255
    photo, square = Photo(Image.fromarray(pixels)), Square(64)
    random.seed(0)
    for view in (square.plain(photo), *(square.random(photo, Augmentation(), True) for _ in range(100))):
        assert min(view[0, 0, 0], view[1, 0, -1], view[2, -1, 0], view[:, -1, -1].min()) > 0.2
    assert Square(64, whole=False).plain(photo).any() == (size == (64, 64))
