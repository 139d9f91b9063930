"""Dice of a trained model on scans with one hot voxel and on oblique scans, with each remedy on and off.

    python -m benchmarks.volume_robustness RUN_DIR [--set val|test] [--degrees 44]

An oblique scan is resampled (cubic) onto a grid of its own shape that is turned about each axis in turn, so the anatomy
stays where it is in the world. In the last row only the header turns, as when slices are planned along tilted anatomy.
"""

import argparse
from dataclasses import replace

import numpy as np
import torch
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

import engines
from data.formats.scans import Grid, Volume
from engines.errors import input_warnings
from funcs.overlap import dice_scores


def with_hot_voxel(case, number, degrees):
    values = case.scan.array.copy()
    values.flat[np.random.default_rng(number).integers(values.size)] = 100 * values.max()
    return Volume(values, case.scan.grid), case.truth


def turned(grid, number, degrees):
    rotation = Rotation.from_euler("xyz"[number % 3], degrees * (-1) ** number, degrees=True).as_matrix()
    centre = (grid.affine @ [*(np.array(grid.shape) - 1) / 2, 1])[:3]
    return Grid(grid.shape, from_matvec(rotation, centre - rotation @ centre) @ grid.affine)


def resampled(case, number, degrees):
    grid = turned(case.scan.grid, number, degrees)
    matrix = grid.indices_in(case.scan.grid)
    values = np.stack([ndimage.affine_transform(channel, matrix, order=3) for channel in case.scan.array])
    return Volume(values.clip(min=case.scan.array.min().clip(max=0)), grid), ndimage.affine_transform(
        case.truth, matrix, order=0
    )


def with_turned_header(case, number, degrees):
    return Volume(case.scan.array, turned(case.scan.grid, number, degrees)), case.truth


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir")
    parser.add_argument("--set", default="val")
    parser.add_argument("--degrees", type=float, default=44)
    arguments = parser.parse_args()
    loaded = engines.load(arguments.run_dir)
    task, usual = loaded.task, loaded.task.settings.inference
    cases = list(task.eval_sets()[arguments.set].dataset)
    input_warnings.set([])

    def dice(change, **settings):
        task.settings.inference, scores = replace(usual, **settings), []
        for number, case in enumerate(cases):
            scan, truth = change(case, number, arguments.degrees)
            scores.append(dice_scores(truth, task.segment(loaded.model, scan).classes, range(1, task.plan.outputs)))
        return f"{np.nanmean(scores):.3f}"

    print(f"As they are: {dice(lambda case, *_: (case.scan, case.truth))}")
    clipped, unclipped = dice(with_hot_voxel), dice(with_hot_voxel, clip_spikes=False)
    print(f"One voxel at 100 times the maximum: {clipped}, not clipped {unclipped}")
    for name, change in (("Oblique", resampled), ("Only the header turned", with_turned_header)):
        print(f"{name}, {arguments.degrees:g}°: {dice(change)}, along its own axes {dice(change, straighten_above=90)}")


if __name__ == "__main__":
    main()
