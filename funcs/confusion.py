"""The confusion matrix and the scores that follow from it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engines import Confusion, Table


def confusion_matrix(truth: Tensor, prediction: Tensor, num_classes: int) -> Tensor:
    """(C, C) int64 counts, indexed [truth, prediction]. Items whose truth is outside 0..C-1 are ignored."""
    truth, prediction = truth.flatten().long(), prediction.flatten().long()
    labelled = (truth >= 0) & (truth < num_classes)
    cells = truth[labelled] * num_classes + prediction[labelled]
    return torch.bincount(cells, minlength=num_classes**2).view(num_classes, num_classes)


@dataclass(frozen=True)
class ClassScores:
    """Per-class ratios, each (C,) and NaN where its denominator is zero."""

    support: NDArray[np.int64]
    precision: NDArray[np.float64]
    recall: NDArray[np.float64]
    f1: NDArray[np.float64]
    iou: NDArray[np.float64]
    accuracy: float


def class_scores(matrix: NDArray[np.int64]) -> ClassScores:
    """`matrix` is (C, C), or (C, C + 1) with a last column of items that got no class: those count as misses."""
    return scores_from_counts(np.diag(matrix), matrix.sum(axis=1), matrix.sum(axis=0)[: len(matrix)])


def scores_from_counts(
    hits: NDArray[np.int64], truths: NDArray[np.int64], predictions: NDArray[np.int64]
) -> ClassScores:
    """From a matrix's diagonal, row sums and column sums, for class counts whose matrix would not fit in memory."""
    with np.errstate(invalid="ignore"):
        return ClassScores(
            support=truths,
            precision=hits / predictions,
            recall=hits / truths,
            f1=2 * hits / (truths + predictions),
            iou=hits / (truths + predictions - hits),
            accuracy=float(hits.sum() / truths.sum()),
        )


def mean_of_defined(scores: NDArray[np.float64]) -> float:
    defined = scores[~np.isnan(scores)]
    return float(defined.mean()) if defined.size else float("nan")


def iou_summary(
    matrix: NDArray[np.int64],
    class_names: Sequence[str],
    columns: Sequence[str] = ("points", "iou", "f1"),
    ignored: Collection[int] = (),
    empty_iou: float = float("nan"),
) -> dict[str, Any]:
    """The metrics `miou`, `mf1`, `accuracy`, `per_class` and `confusion` of a matrix as `class_scores` takes it.

    `columns` are the table's, after the class: `iou`, `f1`, `precision`, `recall`, and `points` or `pixels` for the
    support. `ignored` classes are in neither the table nor the means. A class that is in neither the truth nor the
    prediction has `empty_iou` in `miou`, where NaN leaves it out.
    """
    scores = class_scores(matrix)
    kept = [index for index in range(len(class_names)) if index not in ignored]
    values = [getattr(scores, "support" if name in ("points", "pixels") else name).tolist() for name in columns]
    return {
        "miou": mean_of_defined(np.nan_to_num(scores.iou[kept], nan=empty_iou)),
        "mf1": mean_of_defined(scores.f1[kept]),
        "accuracy": scores.accuracy,
        "per_class": Table(["class", *columns], [[class_names[i], *(column[i] for column in values)] for i in kept]),
        "confusion": Confusion(class_names, matrix[:, : len(matrix)]),
    }
