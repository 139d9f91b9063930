"""What a trained 3D network is good for, beside `deform/pair` and tuned SimpleITK demons, on one thread.

    python -m benchmarks.deform_registration RUN_DIR DATASET [--split test] [--cases whole ...] [task.key=value ...]

DATASET is in the Decathlon layout, with pairs in its splits.json and one voxel size throughout. The demons' settings
are chosen on its validation pairs. Times are CPU seconds from images in memory to a field.
"""

import argparse
import itertools
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from scipy.interpolate import make_interp_spline

import engines
from data.deform.grids import carry_image
from data.deform.pairs import PairFiles, read_pair
from data.deform.scans import ScanFiles, ScanReader
from data.deform.transforms import Transform
from data.formats.decathlon import read_layout, read_splits
from data.formats.scans import Volume
from funcs.deform.metrics import pair_scores
from funcs.deform.registration import register
from models.deform.diffusion import ForwardProcess
from models.deform.fields import axis_lengths

PAIR = ["rigid", "affine", "deformable"]


def demons(pair, sigma, matches_histograms):
    grid = pair.fixed.grid
    arrays = pair.fixed.scaled, carry_image(pair.moving.scaled, pair.aligned_grid, grid)[0].numpy()
    fixed, moving = (sitk.GetImageFromArray(array.T) for array in arrays)
    moving = sitk.HistogramMatching(moving, fixed, 256, 7, True) if matches_histograms else moving
    method = sitk.DiffeomorphicDemonsRegistrationFilter()
    method.SetStandardDeviations(sigma)
    method.SetNumberOfIterations(25)
    coarse = method.Execute(*(sitk.BinShrink(image, [2] * 3) for image in (fixed, moving)))
    field = method.Execute(fixed, moving, sitk.Resample(coarse, fixed, useNearestNeighborExtrapolator=True))
    voxels = torch.tensor(sitk.GetArrayFromImage(field).T, dtype=torch.float32)
    return Transform(grid, pair.moving.grid, pair.shift, voxels)


def tuned_demons(pairs):
    candidates = [partial(demons, sigma=s, matches_histograms=m) for s, m in itertools.product((0.8, 1.2, 1.8), (0, 1))]
    scores = [np.mean([pair_scores(pair, method(pair))["dice"] for pair in pairs]) for method in candidates]
    for method, score in zip(candidates, scores, strict=True):
        print(f"demons {method.keywords}: validation Dice {score:.3f}", flush=True)
    return candidates[np.argmax(scores)]


def bent(pair):
    """The moving image under the forward process's strongest deformation, a tenth of its side on average."""
    scan = pair.moving
    field = ForwardProcess(32).draw([79], scan.grid.shape).total
    warp = Transform(scan.grid, scan.grid, np.zeros(3), (field * axis_lengths(field))[0])
    image = warp.warp_image(scan.scaled[None])
    labels = Volume(warp.warp_labels(scan.labels), scan.grid)
    moving = replace(scan, values=image, scaled=image[0], labels=labels.array, stored_labels=labels)
    return replace(pair, moving=moving)


def sliced(pair, gap):
    """Two fixed slices of every `gap` along the longest axis, interpolated in between and named by a mask."""
    scan, axis = pair.fixed, int(np.argmax(pair.fixed.grid.shape))
    index = np.arange(scan.grid.shape[axis])
    kept = index[(index - len(index) // 2) % gap < 2]
    image = make_interp_spline(kept, scan.scaled.take(kept, axis), k=1, axis=axis)(index.clip(kept[0], kept[-1]))
    image, mask = np.ascontiguousarray(image, np.float32), np.isin(np.indices(scan.grid.shape)[axis], kept)
    return replace(pair, fixed=replace(scan, values=image[None], scaled=image, mask=mask))


CASES = {
    "whole": lambda pair: pair,
    "bent": bent,
    "slices": partial(sliced, gap=12),
    "one_slice": partial(sliced, gap=1000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir")
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    predictor = engines.load(args.run_dir, args.overrides, device="cpu")
    settings, splits = predictor.task.settings, read_splits(read_layout(args.dataset))

    def read(split):
        reader = ScanReader(3, tuple(settings.intensity_range or ()))
        files = ([ScanFiles(case.images[0], case.label) for case in cases] for cases in splits.pairs[split])
        return [read_pair(PairFiles(*both), reader, settings.align) for both in files]

    def ours(stages, masks=True, **changes):
        chosen = replace(settings, inference=replace(settings.inference, stages=stages, **changes))

        def method(pair):
            pair = pair if masks else replace(pair, fixed=replace(pair.fixed, mask=None))
            return register(predictor.model, [pair], chosen)[0].stages["final"]

        return method

    everywhere = {
        "unregistered": ours([]),
        "demons": tuned_demons(read("val")),
        "deform/pair": ours(PAIR),
        "network, 1 step": ours(["network"], network_steps=1),
        "network": ours(["network"]),
        "network, deformable": ours(["network", "deformable"]),
    }
    refined = {"rigid, affine, network, refine": ours(["rigid", "affine", "network", "refine"])}
    refined["network, refine"] = ours(["network", "refine"])
    others = {"whole": refined, "slices": {"deform/pair without the mask": ours(PAIR, masks=False)}}
    pairs = read(args.split)
    refined["network, refine"](pairs[0])  # the first optimizer imports a second's worth of modules
    print("| Case | Method | Dice | HD95 | SDlogJ | Folded, % | Seconds |\n" + "|---" * 7 + "|")
    for case in args.cases:
        torch.manual_seed(0)
        results = defaultdict(list)
        for pair in map(CASES[case], pairs):
            for name, method in (everywhere | others.get(case, {})).items():
                start = time.process_time()
                transform = method(pair)
                seconds, scores = time.process_time() - start, pair_scores(pair, transform)
                results[name].append([*map(scores.get, ("dice", "hd95", "sdlogj")), 100 * scores["folding"], seconds])
        for name, rows in results.items():
            print(f"| {case} | {name} | {' | '.join(f'{mean:.3f}' for mean in np.mean(rows, axis=0))} |", flush=True)


if __name__ == "__main__":
    main()
