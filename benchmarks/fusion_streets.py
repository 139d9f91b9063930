"""Real streets: a segmenter trained on CamVid, and every fusion rule on KITTI scenes that it scores.

`--camvid` holds train/, val/ and test/, each with images/ and masks/ in SegNet's 11 classes. `--kitti` holds a scene
for each sequence, whose cloud has SemanticKITTI's ids in `ground_truth`. Each sequence is the test once, with the one
before it for validation and the rest for training; the scores are those of the summed confusion matrices.
About 15 CPU-minutes; rerun it to go on after an interruption.
"""

import argparse
import json
import logging
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from data.fusion.batch_files import BatchFiles, Selection, join_views
from data.fusion.scenes import find_scenes
from engines import Engine, load, load_config
from funcs.confusion import confusion_matrix, iou_summary
from funcs.fusion.losses import balancing_weights, scored_points
from funcs.fusion.prepare import prepare_scenes
from funcs.fusion.view_fusion import decide
from models.fusion import blending

# CamVid's classes and SemanticKITTI's ids. Terrain, and the ids called "other", have no counterpart and are ignored.
CLASSES = {
    "sky": [], "building": [50], "pole": [80], "road": [40, 44, 60], "pavement": [48], "tree": [70, 71], "sign": [81],
    "fence": [51], "car": [10, 13, 18, 20], "pedestrian": [30], "cyclist": [],
}  # fmt: skip
UNSCORED = [index for index, ids in enumerate(CLASSES.values()) if not ids]
NAMES = f"task.class_names=[{','.join(CLASSES)}]"
FUSION = [
    NAMES, f"task.ignore_labels={UNSCORED}", f"task.prepare.label_ids={list(CLASSES.values())}",
    "task.prepare.sample_points=24000", "task.prepare.points_per_file=1024", "train.batch_size=2", "train.epochs=4",
]  # fmt: skip


def train_segmenter(camvid, run_dir):
    if not (run_dir / "eval/test/metrics.json").exists():
        Engine("segmentation/frozen", "train", run_dir=run_dir, overrides=[f"task.root={camvid}", NAMES]).train()
        Engine(None, "eval", run_dir=run_dir, overrides=["eval.sets=[test]"]).eval()
    return json.loads((run_dir / "eval/test/metrics.json").read_text())["miou"]


def read(paths):
    return join_views(list(BatchFiles(paths, Selection(load_config("fusion/scenes").task.cues))))


def matrix(views, labels):
    scored = scored_points(views)
    return confusion_matrix(views.target[scored], labels[scored], len(CLASSES)).numpy()


def miou(counts):
    return 100 * iou_summary(counts, list(CLASSES), ignored=UNSCORED)["miou"]


def fitted_log_mean(train, val, mixes_classes):
    """The log-mean with a fitted bias and temperature, or a whole linear map. Validation picks the class balance."""
    scored = scored_points(train)
    scores, target = blending.log_mean_scores(train.probs, train.mask)[scored], train.target[scored]

    def fit(balance):
        weights = balancing_weights(target.bincount(minlength=len(CLASSES)).tolist(), balance)
        gain = (torch.eye(len(CLASSES)) if mixes_classes else torch.ones(1)).requires_grad_()
        bias = torch.zeros(len(CLASSES), requires_grad=True)
        optimizer = torch.optim.LBFGS([gain, bias], max_iter=40, line_search_fn="strong_wolfe")

        def logits(values):
            return (values @ gain if mixes_classes else values * gain) + bias

        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(logits(scores), target, weights)
            loss.backward()
            return loss

        optimizer.step(closure)
        return lambda views: logits(blending.log_mean_scores(views.probs, views.mask)).argmax(1)

    return max(map(fit, (0, 0.25, 0.5)), key=lambda rule: miou(matrix(val, rule(val))))


def measure(folder, files):
    """Each rule's confusion matrix on `files["test"]`."""
    for split in ("train", "val"):
        (folder / split).mkdir(parents=True, exist_ok=True)
        for path in files[split]:
            if not (folder / split / path.name).exists():
                (folder / split / path.name).hardlink_to(path)
    Engine("fusion/scenes", "train", run_dir=folder / "run", overrides=[f"task.root={folder}", *FUSION]).train()
    train, val, test = (read(files[split]) for split in ("train", "val", "test"))
    labels = {name: rule(test.probs, test.mask).label for name, rule in blending.RULES.items()}
    labels["log_mean, fitted bias and temperature"] = fitted_log_mean(train, val, False)(test)
    labels["log_mean, fitted linear map"] = fitted_log_mean(train, val, True)(test)
    with torch.no_grad():
        labels["learned"] = decide("learned", load(folder / "run").model, test)[0].label
    labels["oracle"] = blending.oracle(test.probs, test.mask, test.target)
    return {name: matrix(test, found).tolist() for name, found in labels.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--camvid", type=Path, required=True)
    parser.add_argument("--kitti", type=Path, required=True)
    parser.add_argument("--work_dir", type=Path, default=Path("outputs/fusion_streets"))
    args = parser.parse_args()
    logging.getLogger("stepkeel").setLevel(logging.WARNING)
    segmenter, batches = args.work_dir / "segmenter", args.work_dir / "batches"
    print(
        f"CamVid test mIoU: {train_segmenter(args.camvid, segmenter):.3f}, at {time.process_time():.0f} CPU-s",
        flush=True,
    )

    options = load_config("fusion/scenes", [*FUSION, f"task.prepare.segmenter={segmenter}"]).task.prepare
    prepare_scenes(args.kitti, batches, options, list(CLASSES))
    names = sorted(scene.name for scene in find_scenes(args.kitti, options))
    folds = []
    for index, name in enumerate(names):
        held = {"test": [name], "val": [names[index - 1]]}
        held["train"] = [other for other in names if other not in (name, names[index - 1])]
        files = {
            split: sorted(p for s in scenes for p in batches.glob(f"*/{s}.*.pt")) for split, scenes in held.items()
        }
        if not (saved := args.work_dir / name / "confusion.json").exists():
            saved.write_text(json.dumps(measure(saved.parent, files)))
        folds.append(json.loads(saved.read_text()))
    print(f"{'Test mIoU, %':40}   all  {' '.join(f'{name:>5}' for name in names)}")
    for rule in folds[0]:
        counts = np.array([fold[rule] for fold in folds])
        print(f"{rule:40}{miou(counts.sum(0)):6.1f}  {' '.join(f'{miou(one):5.1f}' for one in counts)}")


if __name__ == "__main__":
    main()
