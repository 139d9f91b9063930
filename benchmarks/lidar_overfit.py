"""Each of the five networks must learn one real scan by heart, with the recipe's own sample, loss and prediction.

    python -m benchmarks.lidar_overfit .../semantickitti

The networks are narrowed and the grids coarsened so that this takes minutes on a CPU. `targets` is the accuracy of
giving every point its own cell's target: what the coarse grid costs. Exits 1 if a network ends more than --gap
below that.
"""

import argparse
import sys
import time
from pathlib import Path

import torch

from data.file_lists import LeftOut
from data.lidar.batches import CylinderGrid, RangeImage
from data.lidar.label_maps import SEMANTICKITTI
from data.lidar.scan_files import BinLayout, ScanDataset
from data.lidar.semantickitti import list_scans
from engines import Step, Summed
from funcs.confusion import confusion_matrix
from funcs.lidar.evaluation import PointScores
from funcs.lidar.networks import CREDITS, to_batch
from funcs.lidar.prediction import predict
from funcs.lidar.settings import LidarSettings, ModelSettings
from funcs.lidar.task import LidarTask

STEPS = {"cenet": 200, "cylinder3d": 90}


def overfit(name, piece, steps):
    torch.manual_seed(0)
    width = 0.125 if name in ("cenet", "cylinder3d") else 0.25
    settings = LidarSettings(
        model=ModelSettings(name, width, depth=10, standardise=True),
        voxel_size=0.3,
        cylinder=CylinderGrid(bins=[160, 120, 16]),
        range_image=RangeImage(64, 256),
    )
    task = LidarTask(settings)
    model, sample = task.build_model(), to_batch(settings, piece.scan)
    counts, optimizer = task.counts(sample), torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, steps, pct_start=0.1)
    for step in range(steps):
        terms = task.loss(model, sample, Step(step, 0, steps, {})).values()
        optimizer.zero_grad()
        sum(term.total / counts[term.per] if isinstance(term, Summed) else term for term in terms).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        predicted = torch.from_numpy(predict(model.eval(), settings, SEMANTICKITTI.names, piece))
    return [
        PointScores.metrics(confusion_matrix(sample.point_labels, labels, 20).numpy(), SEMANTICKITTI.names)
        for labels in (predicted, sample.targets.flatten()[sample.point_cells])
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="a SemanticKITTI folder; the first scan of sequence 00 is used")
    parser.add_argument("--models", nargs="+", choices=list(CREDITS), default=list(CREDITS))
    parser.add_argument("--gap", type=float, default=0.03)
    arguments = parser.parse_args()
    files = list_scans(arguments.root, [0], "labels", False, LeftOut(arguments.root))
    (piece,) = ScanDataset(arguments.root, files, BinLayout(), SEMANTICKITTI)[0].pieces

    print("model       accuracy  targets  miou_present  CPU seconds")
    passed = True
    for name in arguments.models:
        start = time.process_time()
        learnt, targets = overfit(name, piece, STEPS.get(name, 60))
        passed &= learnt["accuracy"] >= targets["accuracy"] - arguments.gap
        print(
            f"{name:11} {learnt['accuracy']:8.3f} {targets['accuracy']:8.3f} {learnt['miou_present']:13.3f}"
            f" {time.process_time() - start:12.0f}",
            flush=True,
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
