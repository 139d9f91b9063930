import shutil

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from sklearn import metrics

import engines
from data.image.sources import class_folders, mnist_digits
from data.image_files import read_rgb
from data.input_errors import InputError
from engines.runtime.storage import read_json_lines
from funcs.confusion import class_scores, confusion_matrix
from tests.support.processes import last_weights

COLOURS = {"rød": (200, 30, 30), "train": (30, 200, 30), "青": (30, 30, 200)}


def scene():
    """Grey, so that every mode can hold it, and with no symmetry."""
    image = Image.new("L", (48, 32), 200)
    ImageDraw.Draw(image).rectangle((0, 0, 15, 15), fill=40)
    return image


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    scene().transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=100)


def sixteen_bit(path):
    Image.fromarray(np.asarray(scene()).astype(np.uint16) * 257).save(path)


SAVERS = {
    "turned.jpg": turned,
    "turned.png": turned,
    "turned.tiff": turned,
    "deep.png": sixteen_bit,
    "deep.tif": sixteen_bit,
    "float.tif": lambda path: Image.fromarray(np.asarray(scene(), np.float32) / 255).save(path),
    "grey.JPG": lambda path: scene().save(path, quality=100),
    "palette.png": lambda path: scene().convert("RGB").quantize().save(path),
    "alpha.png": lambda path: scene().convert("RGBA").save(path),
    "grey alpha.v1.2.png": lambda path: scene().convert("LA").save(path),
    "cmyk.jpeg": lambda path: scene().convert("CMYK").save(path, quality=100),
    "写真.webp": lambda path: scene().save(path, lossless=True),
    "plain.BMP": lambda path: scene().save(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_photos_as_people_save_them(tmp_path, name):
    SAVERS[name](tmp_path / name)
    np.testing.assert_allclose(np.asarray(read_rgb(tmp_path / name), int), np.asarray(scene().convert("RGB")), atol=3)


def test_transparency_is_white_whatever_lies_under_it(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert read_rgb(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


def test_damaged_and_huge_files_are_named(tmp_path):
    scene().save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:60])
    with pytest.raises(InputError, match=r"cut\.png is not a readable image"):
        read_rgb(tmp_path / "cut.png")
    (tmp_path / "huge.pgm").write_bytes(b"P5 90000 90000 255 ")
    with pytest.raises(InputError, match="the limit"):
        read_rgb(tmp_path / "huge.pgm")


@pytest.fixture
def root(tmp_path):
    for name, colour in COLOURS.items():
        for number in range(5):
            folder = tmp_path / "photos" / name / ("nested" if number == 0 and name != "train" else "")
            folder.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (30 + number, 30), colour).save(folder / f"{number}.PNG")
        for stray in (".DS_Store", "._0.PNG", "Thumbs.db"):
            (tmp_path / "photos" / name / stray).write_bytes(b"\0")
    return tmp_path / "photos"


def train(run_dir, *overrides, preset="image/smoke"):
    overrides = ["train.max_steps=30", "eval.every_epochs=null", "checkpoint.every_epochs=null", *overrides]
    return engines.Engine(
        preset, overrides=["optimizer.lr=0.03", "log.trackers=[]", *overrides], run_dir=run_dir
    ).train()


def test_one_folder_is_split_learnt_and_used_without_the_data(root, tmp_path, capsys):
    assert train(tmp_path / "run", f"task.root={root}").metrics["val/accuracy"] == 1
    assert "3 of its training images are held out" in capsys.readouterr().err
    moved = root.rename(tmp_path / "elsewhere")
    assert train(tmp_path / "run", f"task.root={moved}", "train.max_steps=31").step == 31
    (moved / "rød/broken.jpg").write_bytes(b"no")
    with pytest.raises(engines.UserError, match="data 'train'"):
        train(tmp_path / "run", f"task.root={moved}", "train.max_steps=32")

    inputs = moved.rename(tmp_path / "inputs")
    engines.Engine(None, "infer", run_dir=tmp_path / "run", input_dir=inputs).infer()
    lines = read_json_lines(tmp_path / "run/infer/inputs/predictions.jsonl")
    assert [line["input"] for line in lines if "error" in line] == ["rød/broken.jpg"] and len(lines) == 16
    assert all(
        line["label"] == line["input"].split("/")[0] and line["confidence"] > 1 / 3 for line in lines if "label" in line
    )


def test_split_folders_and_a_class_unknown_to_training(root, tmp_path):
    for split in ("train", "Validation"):
        shutil.copytree(root, tmp_path / "splits" / split)
    assert {name: len(images.keys) for name, images in class_folders(tmp_path / "splits", 32).items()} == {
        "train": 15,
        "val": 15,
    }
    shutil.rmtree(tmp_path / "splits/train/青")
    with pytest.raises(InputError, match="青"):
        train(tmp_path / "run", f"task.root={tmp_path / 'splits'}")


def test_a_datasets_dataset(tmp_path):
    features = datasets.Features({"photo": datasets.Image(), "label": datasets.ClassLabel(names=list(COLOURS))})
    rows = {"photo": [Image.new("RGB", (9, 9), colour) for colour in COLOURS.values()] * 4, "label": [0, 1, 2] * 4}
    datasets.Dataset.from_dict(rows, features).save_to_disk(tmp_path / "rows")
    with pytest.raises(InputError, match=r"task\.image_column"):
        train(tmp_path / "run", f"task.dataset={tmp_path / 'rows'}")
    result = train(tmp_path / "run", f"task.dataset={tmp_path / 'rows'}", "task.image_column=photo")
    assert result.metrics["val/accuracy"] == 1


TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
BACKBONES = {
    "vit": {**TINY, "image_size": 16, "patch_size": 4},
    "dinov2": {**TINY, "patch_size": 7},
    "resnet": {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]},
}


@pytest.mark.parametrize(("kind", "frozen"), [("vit", False), ("dinov2", True), ("resnet", True)])
def test_transformers_backbones_start_pretrained_and_load_without_their_source(root, tmp_path, kind, frozen):
    network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **BACKBONES[kind]))
    network.save_pretrained(tmp_path / "backbone")
    overrides = [f"task.backbone={tmp_path / 'backbone'}", f"task.freeze_backbone={frozen}", "optimizer.lr=1e-4"]
    train(tmp_path / "run", f"task.root={root}", "train.max_steps=3", *overrides)
    trained = last_weights(tmp_path / "run")
    moved = max(
        (trained[f"backbone.network.{name}"] - value).abs().max() for name, value in network.state_dict().items()
    )
    assert moved == 0 if frozen else 0 < moved < 1e-3
    shutil.rmtree(tmp_path / "backbone")
    assert engines.load(tmp_path / "run").predict(root / "青/1.PNG")["label"] in COLOURS


def test_digits_are_split_cleanly():
    splits = mnist_digits()
    assert sorted([*splits["train"].keys, *splits["val"].keys]) == list(range(5000))
    assert np.bincount(list(map(int, splits["val"].labels))).tolist() == [100] * 10


def test_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    truth, prediction = rng.integers(0, 5, (2, 300))
    truth[:20] = 255
    scores = class_scores(confusion_matrix(torch.tensor(truth), torch.tensor(prediction), 5).numpy())
    pair = truth[20:], prediction[20:]
    ours = [scores.precision, scores.recall, scores.f1, scores.support, scores.iou]
    np.testing.assert_allclose(
        ours, [*metrics.precision_recall_fscore_support(*pair), metrics.jaccard_score(*pair, average=None)]
    )
    assert scores.accuracy == metrics.accuracy_score(*pair)
