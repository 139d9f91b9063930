"""Scoring a classifier."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engines import Confusion, EvalFunc, Metrics, Table, Task, Totals
from funcs.confusion import ClassScores, mean_of_defined, scores_from_counts
from funcs.image.pictures import prediction_sheet

_LISTED_MISTAKES = 50


class ScoreClasses(EvalFunc[Task]):
    """One class per image."""

    def score(self, model: Any, batch: tuple[Tensor, Tensor], indices: Sequence[int]) -> Totals:
        images, labels = batch
        classes = self.task.facts["class_names"]
        logits = model(images).float()
        loss = F.cross_entropy(logits, labels, reduction="sum")
        pairs = list(zip(labels.tolist(), logits.argmax(dim=1).tolist(), strict=True))
        if indices[0] == 0:
            captions = [(classes[truth], classes[predicted]) for truth, predicted in pairs]
            prediction_sheet(_views(self, images), captions).save(self.picture_path("first_batch"))
        return {"loss": loss, "pairs": Counter(pairs)}

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        classes, pairs = self.task.facts["class_names"], totals["pairs"]
        (truths, predictions), counts = np.transpose(list(pairs)), np.array(list(pairs.values()))
        sums = (truths, counts * (truths == predictions)), (truths, counts), (predictions, counts)
        scores = scores_from_counts(*(np.bincount(of, terms, len(classes)).astype(int) for of, terms in sums))
        detail: dict[str, Any]
        if len(classes) <= self.task.settings.max_matrix_classes:
            matrix = np.zeros((len(classes), len(classes)), int)
            matrix[truths, predictions] = counts
            detail = {"confusion": Confusion(classes, matrix)}
        else:
            mistakes = sorted((-count, *pair) for pair, count in pairs.items() if pair[0] != pair[1])
            rows = [(classes[truth], classes[other], -count) for count, truth, other in mistakes[:_LISTED_MISTAKES]]
            detail = {"commonest_mistakes": Table(["class", "predicted", "images"], rows)}
        return {
            "accuracy": scores.accuracy,
            "balanced_accuracy": mean_of_defined(scores.recall),
            "loss": totals["loss"] / num_samples,
            "per_class": _per_class(classes, scores),
            **detail,
        }


class ScoreLabelSets(EvalFunc[Task]):
    """Any number of classes per image. `accuracy` is the share of images whose whole set is right."""

    def score(self, model: Any, batch: tuple[Tensor, Tensor], indices: Sequence[int]) -> Totals:
        images, targets = batch
        logits = model(images).float()
        truth, predicted = targets.bool(), logits.sigmoid() >= self.task.settings.threshold
        if indices[0] == 0:
            classes = self.task.facts["class_names"]
            named = (["+".join(compress(classes, row)) or "-" for row in rows.tolist()] for rows in (truth, predicted))
            prediction_sheet(_views(self, images), [*zip(*named, strict=True)]).save(self.picture_path("first_batch"))
        return {
            "loss": F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / logits.shape[1],
            "right": (truth == predicted).all(dim=1).sum(),
            "counts": torch.stack([truth & predicted, truth, predicted]).sum(dim=1),
        }

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        scores = scores_from_counts(*totals["counts"])
        return {
            "accuracy": totals["right"] / num_samples,
            "macro_f1": mean_of_defined(scores.f1),
            "micro_f1": scores_from_counts(*totals["counts"].sum(axis=1, keepdims=True)).f1[0],
            "loss": totals["loss"] / num_samples,
            "per_class": _per_class(self.task.facts["class_names"], scores),
        }


def _views(func: EvalFunc[Any], images: Tensor) -> Callable[[int], Tensor]:
    """Of a set's first batch, which may hold cached features."""
    return func.task.images(func.set_name).view if images.ndim == 2 else images.__getitem__


def _per_class(classes: Sequence[str], scores: ClassScores) -> Table:
    columns = (column.tolist() for column in (scores.support, scores.precision, scores.recall, scores.f1))
    return Table(["class", "images", "precision", "recall", "f1"], list(zip(classes, *columns, strict=True)))
