"""The confusion matrix and the scores that follow from it."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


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
    hits, truths, predictions = np.diag(matrix), matrix.sum(axis=1), matrix.sum(axis=0)
    with np.errstate(invalid="ignore"):
        return ClassScores(
            support=truths,
            precision=hits / predictions,
            recall=hits / truths,
            f1=2 * hits / (truths + predictions),
            iou=hits / (truths + predictions - hits),
            accuracy=float(hits.sum() / matrix.sum()),
        )


def mean_of_defined(scores: NDArray[np.float64]) -> float:
    defined = scores[~np.isnan(scores)]
    return float(defined.mean()) if defined.size else float("nan")
