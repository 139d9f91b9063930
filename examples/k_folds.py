"""Cross-validation, with a run folder for each fold: `python -m examples.k_folds [FOLDER]`."""

import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from torch.utils.data import Subset

from engines import Engine, EvalSet, Stream
from examples.moons import Moons, MoonSettings, moons


@dataclass
class FoldSettings(MoonSettings):
    fold: int = 0
    folds: int = 5


class Fold(Moons):
    Settings = FoldSettings

    def rows(self, is_held_out):
        fold, folds = self.settings.fold, self.settings.folds
        return Subset(moons(1000, seed=0), [row for row in range(1000) if (row * folds // 1000 == fold) == is_held_out])

    def streams(self):
        return {"train": Stream(self.rows(is_held_out=False))}

    def eval_sets(self):
        return {"val": EvalSet(self.rows(is_held_out=True))}


def cross_validate(folder="outputs/folds", folds=5):
    """Each fold's last score. Its best would flatter, since that fold's samples chose it."""
    tasks = {Path(folder, f"fold_{fold}"): Fold(FoldSettings(fold=fold, folds=folds)) for fold in range(folds)}
    results = [Engine("examples/moons.yaml", task=task, run_dir=run_dir).train() for run_dir, task in tasks.items()]
    return [result.metrics["val/accuracy"] for result in results]


if __name__ == "__main__":
    scores = cross_validate(*sys.argv[1:])
    print(f"Accuracy {statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}")
