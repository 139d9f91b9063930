"""Which real scans the check of inputs refuses. It compares records, so no network is trained.

    python -m benchmarks.volume_input_check DATA

DATA holds `hippocampus/`, `volume/` and `clinic/`. The wrong scans are made from test cases.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from data.formats.decathlon import read_layout, read_splits
from data.formats.scans import Grid, Volume, read_image, read_labels
from data.volume.demo_data import write_demo
from data.volume.likeness import TrainingRecord
from data.volume.thumbnails import Thumbnail


def record_of(pairs):
    scans, labels = [read_image(scan) for scan, _ in pairs], [read_labels(ids) for _, ids in pairs]
    return TrainingRecord.of(
        [Thumbnail.from_json(Thumbnail.of(scan.array, scan.grid).to_json()) for scan in scans],
        [Thumbnail.of(ids.array[None] > 0, ids.grid) for ids in labels],
    )


def mistakes(scans):
    def with_axes(factors):
        return [Volume(one.array, Grid(one.grid.shape, one.grid.affine @ np.diag([*factors, 1]))) for one in scans]

    return {
        "contrast inverted": [Volume(one.array.max() - one.array, one.grid) for one in scans],
        "voxel size doubled": with_axes([2, 2, 2]),
        "voxel size halved": with_axes([0.5, 0.5, 0.5]),
        "header turned over": with_axes([1, -1, -1]),
        "noise": [Volume(np.random.default_rng(0).random(scans[0].array.shape, np.float32), scans[0].grid)],
    }


def cubes(scan, side, count):
    corners = np.random.default_rng(1).uniform(0.25, 0.75, (count, 3)) * (np.array(scan.grid.shape) - side)
    grid = Grid((side,) * 3, scan.grid.affine)
    return [Volume(scan.array[:, *(slice(n, n + side) for n in corner)], grid) for corner in corners.astype(int)]


def report(title, record, groups):
    print(title)
    for name, scans in groups.items():
        started = time.process_time()
        faults = [record.mismatch(Thumbnail.of(scan.array, scan.grid), [False]) for scan in scans]
        seconds, example = (time.process_time() - started) / len(scans), next(filter(None, faults), "")
        print(f"  {name}: {sum(map(bool, faults))} of {len(scans)} refused, {seconds:.2f} s each. {example[:90]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    splits = read_splits(read_layout(data / "hippocampus")).cases
    crops = {split: [read_image(case.images[0]) for case in cases] for split, cases in splits.items()}
    heads = [read_image(path) for path in sorted((data / "volume/ixi/images").glob("*.nii.gz"))]
    ct = read_image(data / "clinic/abdomen/ct.nii.gz")
    others = {"6 cm of an abdominal CT": cubes(ct, 20, 6), "10 cm of a head": cubes(heads[0], 50, 3)}
    record = record_of([(case.images[0], case.label) for case in splits["train"]])
    report("Hippocampus", record, crops | mistakes(crops["test"][::6]) | others)

    def read(*names):
        return [read_image(data / f"{name}.nii.gz") for name in names]

    groups = {
        "IXI": heads,
        "other T1 heads": read("clinic/two_contrasts/t1", "volume/awkward/oblique_slope_MR_Gd"),
        "T2 and PD": read("volume/mni_head_2mm/t2", "volume/unet_studio/human.t2w", "clinic/two_contrasts/pd"),
        "CT": [ct],
    }
    with tempfile.TemporaryDirectory() as name:
        write_demo(*(Path(name, part) for part in ("template", "samples", "labels")), 3)
        for title, folder in (("Whole head", data / "volume/mni_head_2mm"), ("Brain alone", Path(name, "template"))):
            record = record_of([(folder / "t1.nii.gz", folder / "tissue.nii.gz")])
            report(f"{title}, one template", record, groups | mistakes(heads[-2:]))


if __name__ == "__main__":
    main()
