"""Accuracy and time per pair of a trained 3D model, beside SimpleITK's diffeomorphic demons, on one thread.

    python -m benchmarks.deform_registration RUN_DIR DATASET [--split test] [task.key=value ...]

DATASET is in the Decathlon layout, with pairs in its splits.json and one voxel size throughout. Times are CPU seconds
from images in memory to a field. Needs SimpleITK.
"""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch

import engines
from data.decathlon import read_layout, read_splits
from data.deform.grids import carry_field, carry_image
from data.deform.pairs import PairFiles, read_pair
from data.deform.scans import ScanFiles, ScanReader
from data.deform.transforms import Transform
from data.scans import Grid
from funcs.deform.metrics import pair_scores
from funcs.deform.registration import register

PADDED_SHAPE = (48, 64, 48)


def demons(pair, padded):
    grid = pair.fixed.grid
    if padded:
        affine = grid.affine.copy()
        affine[:3, 3] -= affine[:3, :3] @ ((np.array(PADDED_SHAPE) - grid.shape) // 2)
        grid = Grid(PADDED_SHAPE, affine)
    sources = ((pair.fixed.scaled, pair.fixed.grid), (pair.moving.scaled, pair.aligned_grid))
    images = [sitk.GetImageFromArray(carry_image(*source, grid)[0].numpy().T) for source in sources]
    method = sitk.DiffeomorphicDemonsRegistrationFilter()
    method.SetNumberOfIterations(50)
    method.SetStandardDeviations(1.0)
    field = torch.tensor(sitk.GetArrayFromImage(method.Execute(*images)).T, dtype=torch.float32)
    return Transform(pair.fixed.grid, pair.moving.grid, pair.shift, carry_field(field, grid, pair.fixed.grid))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir")
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    predictor = engines.load(args.run_dir, args.overrides, device="cpu")
    settings = predictor.task.settings

    def ours(**changes):
        return lambda pair: register(predictor.model, pair, replace(settings, **changes))["final"]

    unrefined = replace(settings.refine, steps=0)
    methods = {
        "unregistered": ours(network_steps=0, refine=unrefined),
        "network": ours(refine=unrefined),
        "network and refinement": ours(),
        "refinement alone": ours(network_steps=0),
        "demons, padded grid": partial(demons, padded=True),
        "demons, fixed image's grid": partial(demons, padded=False),
    }
    results = defaultdict(list)
    for index, cases in enumerate(read_splits(read_layout(args.dataset)).pairs[args.split]):
        files = PairFiles(*(ScanFiles(case.images[0], case.label) for case in cases))
        pair = read_pair(files, ScanReader(3, tuple(settings.intensity_range or ())), settings.align)
        if index == 0:
            ours()(pair)  # the first optimizer imports a second's worth of modules
        for name, method in methods.items():
            start = time.process_time()
            transform = method(pair)
            seconds = time.process_time() - start
            scores = pair_scores(pair, transform)
            results[name].append([scores["dice"], scores["hd95"], scores["sdlogj"], 100 * scores["folding"], seconds])
    print("| Method | Dice | HD95 | SDlogJ | Folded, % | Seconds | Worst pair folded, % |\n" + "|---" * 7 + "|")
    for name, rows in results.items():
        figures = [*np.mean(rows, axis=0), np.max(rows, axis=0)[3]]
        print(f"| {name} | {' | '.join(f'{figure:.3f}' for figure in figures)} |")


if __name__ == "__main__":
    main()
