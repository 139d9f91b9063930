import shutil

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn import metrics

import engines
from data.image.hub_rows import hub_source
from data.image.sources import mnist_digits
from data.split_names import SplitChoice
from engines.errors import InputError
from engines.runtime.storage import read_json_lines
from funcs.confusion import class_scores, confusion_matrix
from funcs.image.evaluation import ScoreClasses, ScoreLabelSets
from funcs.image.settings import ClassifySettings
from funcs.image.task import ClassifyTask
from tests.support.processes import last_weights

COLOURS = {"rød": (200, 30, 30), "train": (30, 200, 30), "青": (30, 30, 200)}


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
    said = capsys.readouterr().err
    assert "3 of its training images are held out" in said
    assert "12 images in train, 3 images in val" in said and "3 classes: rød (4), train (4), 青 (4)" in said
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


def test_several_labels_are_learnt_from_a_table_and_predicted_from_memory(tmp_path):
    colours = {"red": (220, 0, 0), "red;blue": (220, 0, 220), "blue": (0, 0, 220), "[]": (0, 0, 0)}
    rows = [(f"{number:03}", labels) for number, labels in enumerate([*colours] * 6)]
    for name, labels in rows:
        Image.new("RGB", (9, 9 + int(name)), colours[labels]).save(tmp_path / f"{name}.png")
    (tmp_path / "labels.csv").write_text("\n".join(map(",".join, [("id", "labels"), *rows])))
    run_dir, root = tmp_path / ".run", f"task.root={tmp_path}"
    assert train(run_dir, root, "task.augment.rotation=0", "task.augment.shift=0").metrics["val/macro_f1"] == 1

    predictor = engines.load(run_dir)
    pictures = [Image.new("RGB", (9, 9), colour) for colour in colours.values()]
    lines = predictor.predict([*pictures, np.asarray(pictures[1])])
    assert [sorted(line["labels"]) for line in lines] == [["red"], ["blue", "red"], ["blue"], [], ["blue", "red"]]
    assert lines[1]["confidences"] == pytest.approx(predictor.predict(tmp_path / "001.png")["confidences"], abs=1e-5)

    (tmp_path / "labels.csv").write_text((tmp_path / "labels.csv").read_text().replace("000,red", "000,blue"))
    with pytest.raises(engines.UserError, match="data 'train'"):
        train(run_dir, root, "task.augment.rotation=0", "task.augment.shift=0", "train.max_steps=31")


def scored(func, logits, truth, tmp_path, **settings):
    task = ClassifyTask(ClassifySettings(**settings))
    task.facts = {"class_names": list("abcde")}
    scorer, images = func(task, "val", tmp_path), torch.zeros(len(truth), 3, 8, 8)
    totals = scorer.score(lambda _: logits, (images, truth), range(len(truth)))
    return scorer.summarise({k: v.numpy() if torch.is_tensor(v) else v for k, v in totals.items()}, len(truth))


def test_many_classes_are_scored_alike_without_a_matrix(tmp_path):
    torch.manual_seed(0)
    logits, truth = torch.randn(200, 5), torch.randint(5, (200,))
    dense, sparse = (scored(ScoreClasses, logits, truth, tmp_path, max_matrix_classes=most) for most in (5, 4))
    matrix = dense.pop("confusion").matrix
    np.testing.assert_array_equal(matrix, metrics.confusion_matrix(truth, logits.argmax(1)))
    assert sorted(sparse.pop("commonest_mistakes").rows) == [
        ("abcde"[i], "abcde"[j], matrix[i, j]) for i, j in zip(*matrix.nonzero(), strict=True) if i != j
    ]
    assert sparse == dense


def test_label_sets_are_scored_as_scikit_learn_does(tmp_path):
    torch.manual_seed(0)
    logits, truth = torch.randn(200, 5), torch.randint(2, (200, 5))
    ours, pair = (
        scored(ScoreLabelSets, logits, truth.float(), tmp_path, threshold=0.4),
        (truth, logits.sigmoid() >= 0.4),
    )
    assert [ours["accuracy"], ours["macro_f1"], ours["micro_f1"]] == pytest.approx(
        [metrics.accuracy_score(*pair), *(metrics.f1_score(*pair, average=kind) for kind in ("macro", "micro"))]
    )


def test_split_folders_and_a_class_unknown_to_training(root, tmp_path):
    for split in ("train", "Validation"):
        shutil.copytree(root, tmp_path / "splits" / split)
    shutil.rmtree(tmp_path / "splits/train/青")
    with pytest.raises(InputError, match="青"):
        train(tmp_path / "run", f"task.root={tmp_path / 'splits'}")


def test_a_datasets_dataset(tmp_path):
    features = datasets.Features({"photo": datasets.Image(), "label": datasets.ClassLabel(names=list(COLOURS))})
    rows = {
        "photo": [Image.new("RGB", (9, 9 + n), colour) for n in range(4) for colour in COLOURS.values()],
        "label": [0, 1, 2] * 4,
    }
    datasets.Dataset.from_dict(rows, features).save_to_disk(tmp_path / "rows")
    with pytest.raises(InputError, match=r"task\.image_column"):
        train(tmp_path / "run", f"task.dataset={tmp_path / 'rows'}")
    result = train(tmp_path / "run", f"task.dataset={tmp_path / 'rows'}", "task.image_column=photo")
    assert result.metrics["val/accuracy"] == 1


def test_a_datasets_dataset_with_lists_of_labels_and_other_splits(tmp_path, caplog):
    features = datasets.Features({"image": datasets.Image(), "label": [datasets.ClassLabel(names=["b", "a"])]})
    rows = datasets.Dataset.from_dict({"image": [Image.new("RGB", (9, 9))] * 3, "label": [[0, 1], [], [1]]}, features)
    datasets.DatasetDict(train=rows, dev=rows, extra=rows).save_to_disk(tmp_path)
    splits = hub_source(str(tmp_path), None, "image", "label", SplitChoice()).splits
    assert {name: images.labels for name, images in splits.items()} == {
        n: [("a", "b"), (), ("a",)] for n in ("train", "val")
    }
    assert "3 row(s) of the split 'extra'" in caplog.text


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
