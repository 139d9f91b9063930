"""Every fusion rule on the synthetic benchmark's test scenes, for degraded and clean photos.

Each seed makes its own scenes, 2D network and fusion models. The demo's settings were chosen on the validation scenes
of seed 0, so the default seeds are scenes that no choice has seen. About 5 CPU-minutes for each seed and kind of
photo; rerun it to go on after an interruption.
"""

import argparse
import json
import logging
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from data.fusion.batch_files import BatchFiles, Selection, join_views
from engines import Engine, load_config
from funcs.confusion import class_scores, confusion_matrix, mean_of_defined
from models.fusion.blending import log_mean_scores


def train_and_test(run_dir, *overrides):
    Engine(load_config("fusion/demo", overrides), "train", run_dir=run_dir).train()
    return Engine(None, "eval", run_dir=run_dir, overrides=["eval.sets=[test]"]).eval()["test"]


def shuffle_cues(batches, target):
    """The control: each point keeps its cues, but they no longer belong to the right views."""
    generator = torch.Generator().manual_seed(0)
    for path in sorted(batches.glob("*/*.pt")):
        contents = torch.load(path, weights_only=True)
        order = (torch.rand(contents["mask"].shape, generator=generator) + ~contents["mask"]).argsort(1)
        contents["visibility"] = contents["visibility"].take_along_dim(order[..., None], 1)
        (target / path.parent.name).mkdir(parents=True, exist_ok=True)
        torch.save(contents, target / path.relative_to(batches))
    return target


def calibrated_log_mean(batches):
    """The log-mean with a temperature and a bias per class, fitted on the training scenes."""

    def read(split):
        views = join_views(list(BatchFiles(sorted((batches / split).glob("*.pt")), Selection())))
        seen = views.mask.any(1)
        return log_mean_scores(views.probs, views.mask)[seen], views.target[seen]

    scores, target = read("train")
    gain, bias = torch.ones(1, requires_grad=True), torch.zeros(scores.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([gain, bias], max_iter=50, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(gain * scores + bias, target)
        loss.backward()
        return loss

    optimizer.step(closure)
    scores, target = read("test")
    matrix = confusion_matrix(target, (gain * scores + bias).argmax(1), len(bias))
    return mean_of_defined(class_scores(matrix.numpy()).iou)


def measure(folder, seed, degraded):
    full = train_and_test(folder / "demo", f"seed={seed}", f"task.demo.degraded={degraded}")
    batches = folder / "demo" / "batches"

    def variant(name, root, *overrides):
        return train_and_test(folder / name, f"seed={seed}", f"task.root={root}", *overrides)["miou"]

    shuffled, cues_only = shuffle_cues(batches, folder / "shuffled_batches"), "task.use_logit_features=false"
    return {
        "vote": full["miou_vote"],
        "mean": full["miou_mean"],
        "log-mean": full["miou_log_mean"],
        "log-mean, fitted bias and temperature": calibrated_log_mean(batches),
        "learned, cues shuffled across views": variant("shuffled", shuffled, cues_only),
        "learned, cues": variant("cues", batches, cues_only),
        "learned, cues + scores, MLP": variant("mlp", batches, "task.model=mlp", "optimizer.lr=1e-3"),
        "learned, cues + scores": full["miou"],
        "oracle": full["miou_oracle"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[201, 202, 203])
    parser.add_argument("--photos", nargs="+", choices=["degraded", "clean"], default=["degraded", "clean"])
    parser.add_argument("--work_dir", type=Path, default=Path("outputs/fusion_accuracy"))
    args = parser.parse_args()
    logging.getLogger("stepkeel").setLevel(logging.WARNING)
    for photos in args.photos:
        results = []
        for seed in args.seeds:
            saved = args.work_dir / f"{photos}_{seed}" / "miou.json"
            if not saved.exists():
                saved.write_text(json.dumps(measure(saved.parent, seed, photos == "degraded"), indent=1))
            results.append(json.loads(saved.read_text()))
        table = {name: 100 * np.array([result[name] for result in results]) for name in results[0]}
        for baseline in ("log-mean, fitted bias and temperature", "log-mean", "mean"):
            table[f"gain over the {baseline}"] = table["learned, cues + scores"] - table[baseline]
        print(f"\nTest mIoU, synthetic, {photos} photos: mean (seeds {args.seeds})")
        for name, values in table.items():
            print(f"  {name:54}{values.mean():6.1f}  ({', '.join(f'{value:.1f}' for value in values)})", flush=True)


if __name__ == "__main__":
    main()
