"""Whether a network's variants are like real cases, what they add to a segmenter, and the forward process's strength.

    python -m benchmarks.deform_variants RUN_DIR DATASET WORK_DIR [--parts overlap segmentation forward_process]

RUN_DIR is a run of deform/variants on DATASET, which is in the Decathlon layout with one voxel size throughout.
`overlap` scores written variants of its test cases against the majority labels of its training cases. `segmentation`
trains volume/decathlon three times, equally long, on five labelled cases, and scores it on the test cases.
"""

import argparse
import itertools
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np

import engines
from data.formats.decathlon import read_layout, read_splits
from funcs.deform.metrics import field_scores
from models.deform.diffusion import ForwardProcess, composition_counts

BOX = np.array([56, 72, 56])  # voxels, in which crops are centred


def copied(cases, folder, images="images", labels="labels"):
    for kind in (images, labels):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for case in cases:
        shutil.copyfile(case.images[0], folder / images / f"{case.name}.nii.gz")
        shutil.copyfile(case.label, folder / labels / f"{case.name}.nii.gz")
    return folder


def write_variants(run_dir, cases, folder, **settings):
    """For each case, its line and its variants' (image, labels) paths."""
    overrides = [f"task.inference.variants.{key}={value}" for key, value in settings.items()]
    lines = engines.load(run_dir, overrides, device="cpu").predict(copied(cases, folder / "in"), folder / "out")
    kinds = [(f"variant_{index:03d}", f"labels_{index:03d}") for index in range(settings["count"])]
    return [(line, [[folder / "out" / line["outputs"][kind] for kind in both] for both in kinds]) for line in lines]


def centred(path):
    """(2, *BOX): where each of the two labels is."""
    labels = np.asarray(nibabel.load(path).dataobj)
    spare = BOX - labels.shape
    return np.pad(labels, np.c_[spare // 2, spare - spare // 2]) == np.array([1, 2]).reshape(2, 1, 1, 1)


def dice(first, second):
    return np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in zip(first, second, strict=True)])


def overlap(run_dir, splits, work):
    population = sum(centred(case.label).astype(np.int16) for case in splits["train"]) > len(splits["train"]) / 2
    cases = sorted(splits["test"], key=lambda case: case.name)
    real = [centred(case.label) for case in cases]
    print(f"Real test cases overlap the population by {np.mean([dice(one, population) for one in real]):.3f}.")
    print("| | Population | Source | Each other | Moved, % of side | Worst folded, % |\n" + "|---" * 6 + "|")
    for name, settings in (("Random start", {"steps": 0}), ("Variants", {})):
        made = write_variants(run_dir, cases, work / f"overlap {name}", count=2, **settings)
        maps = [[centred(labels) for _, labels in files] for _, files in made]
        figures = (
            np.mean([dice(one, population) for both in maps for one in both]),
            np.mean([dice(one, source) for both, source in zip(maps, real, strict=True) for one in both]),
            np.mean([dice(*both) for both in maps]),
            100 * np.mean([line["movement"] for line, _ in made]),
            100 * max(one["folding"] for line, _ in made for one in line["variants"]),
        )
        print(f"| {name} | {' | '.join(f'{figure:.3f}' for figure in figures)} |", flush=True)


def segmentation(run_dir, splits, work, args):
    cases = [
        splits["train"][index] for index in np.random.default_rng(args.seed).choice(len(splits["train"]), 5, False)
    ]
    arms = {"none": None, "random": {"steps": 0, "strength": args.random_strength}, "variants": {}}
    for arm, settings in arms.items():
        root = copied([*cases, *splits["test"]], work / arm / "data", "imagesTr", "labelsTr")
        names = [case.name for case in cases]
        made = [] if settings is None else write_variants(run_dir, cases, work / arm, count=args.count, **settings)
        for number, files in enumerate(itertools.chain.from_iterable(files for _, files in made)):
            names.append(f"variant{number}")
            for source, kind in zip(files, ("imagesTr", "labelsTr"), strict=True):
                shutil.copyfile(source, root / kind / f"{names[-1]}.nii.gz")
        (root / "splits.json").write_text(json.dumps({"train": names, "test": [case.name for case in splits["test"]]}))
        overrides = [f"task.root={root}", f"train.max_steps={args.steps}", f"seed={args.seed}", "eval.sets=[]"]
        engines.Engine("volume/decathlon", run_dir=work / arm / "run", overrides=overrides).train()
        scores = engines.Engine(None, "eval", run_dir=work / arm / "run", overrides=["eval.sets=[test]"]).eval()["test"]
        moved = 100 * np.mean([line["movement"] for line, _ in made] or [0])
        print(
            f"RESULT {arm}: {len(names)} cases, moved {moved:.1f}% of the side, Dice {scores['dice']:.3f}", flush=True
        )


def forward_process():
    print("| t | n, k | Total, % of side | Step, % | Folded, % |\n" + "|---" * 5 + "|")
    for t in (20, 40, 64, 79):
        drawn = ForwardProcess().draw([t] * 4, (64, 64, 64))
        total, step = (100 * field.norm(dim=1).mean() for field in drawn)
        folded = 100 * np.mean([field_scores(64 * field)["folding"] for field in drawn.total])
        print(f"| {t} | {composition_counts(t)} | {total:.1f} | {step:.2f} | {folded:.3f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir")
    parser.add_argument("dataset", type=Path)
    parser.add_argument("work", type=Path)
    parts = ("overlap", "segmentation", "forward_process")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--steps", type=int, default=400, help="of each segmenter's training")
    parser.add_argument("--count", type=int, default=16, help="variants of each labelled case")
    parser.add_argument("--random_strength", type=int, default=40, help="of the smooth random deformations")
    parser.add_argument("--seed", type=int, default=0, help="chooses the five cases")
    args = parser.parse_args()
    splits, work = read_splits(read_layout(args.dataset)).cases, args.work.absolute()
    if "overlap" in args.parts:
        overlap(args.run_dir, splits, work)
    if "segmentation" in args.parts:
        segmentation(args.run_dir, splits, work, args)
    if "forward_process" in args.parts:
        forward_process()


if __name__ == "__main__":
    main()
