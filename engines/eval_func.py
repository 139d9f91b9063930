"""Eval funcs: fold batches into small totals, then summarise them once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

TaskT = TypeVar("TaskT")

# Numbers, tensors and arrays (of a fixed shape) are added up, as int64 or float64 NumPy values. Lists are joined in
# sample order: use them only for per-case results, since they grow with the set. Dicts merge key by key.
Totals = Mapping[str, Any]

# Numbers (ratios in 0..1; NaN is written as null), a Table, a Confusion, or any JSON value. Top-level numbers are
# logged as curves and can choose the best checkpoint.
Metrics = Mapping[str, Any]


@dataclass(frozen=True)
class PerSample:
    """Among the totals: a tensor with a row for each sample. `summarise` gets all rows, in the set's order."""

    rows: Any


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Confusion:
    classes: Sequence[str]
    matrix: Any  # (classes, classes) counts, indexed [truth, prediction]


class EvalFunc(Generic[TaskT]):
    """Scores one evaluation set. Built anew on every rank for each evaluation.

    `output_dir` starts empty and is shared by the ranks. Pictures saved as `output_dir/pictures/*.png` also go to
    TensorBoard and the report. torchmetrics objects that `score` updates hold the whole set in `summarise`.

    Where no files are written and every metric is a mean over samples, a plain function
    `(model, batch) -> totals` serves as an eval func.
    """

    def __init__(self, task: TaskT, set_name: str, output_dir: Path) -> None:
        self.task = task
        self.set_name = set_name
        self.output_dir = output_dir

    def score(self, model: Any, batch: Any, indices: Sequence[int]) -> Totals:
        """This batch's totals. `indices` are its samples' indices in the dataset.

        Runs in eval mode, under `no_grad` and autocast, with the batch on the device and the generators seeded.
        """
        raise NotImplementedError

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        """Turn the whole set's totals into metrics. Runs once, on the main process, after every rank's last write."""
        return {name: total / num_samples for name, total in totals.items()}

    def picture_path(self, name: str) -> Path:
        folder = self.output_dir / "pictures"
        folder.mkdir(exist_ok=True)
        return folder / f"{name}.png"


EvalFuncLike = type[EvalFunc[Any]] | Callable[[Any, Any], Totals]
