"""Scoring a classifier."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engines import Confusion, EvalFunc, Metrics, Table, Task, Totals
from funcs.confusion import ClassScores, confusion_matrix, mean_of_defined, scores_from_counts
from funcs.image.pictures import prediction_sheet

_LISTED_MISTAKES = 50


class ScoreClasses(EvalFunc[Task]):
    """One class per image."""

    def score(self, model: Any, batch: tuple[Tensor, Tensor], indices: Sequence[int]) -> Totals:
        images, labels = batch
        classes = self.task.facts["class_names"]
        logits = model(images).float()
        loss = F.cross_entropy(logits, labels, reduction="sum")
        labels, predicted = labels.cpu(), logits.argmax(dim=1).cpu()
        if indices[0] == 0:
            sheet = prediction_sheet(_views(self, images), labels.tolist(), predicted.tolist(), classes)
            sheet.save(self.picture_path("first_batch"))
        if len(classes) <= self.task.settings.max_matrix_classes:
            return {"loss": loss, "confusion": confusion_matrix(labels, predicted, len(classes))}
        right = labels == predicted
        mistakes = Counter(zip(labels[~right].tolist(), predicted[~right].tolist(), strict=True))
        counts = [torch.bincount(items, minlength=len(classes)) for items in (labels[right], labels, predicted)]
        return {"loss": loss, "counts": torch.stack(counts), "mistakes": mistakes}

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        classes = self.task.facts["class_names"]
        detail: dict[str, Any]
        if (matrix := totals.get("confusion")) is not None:
            scores = scores_from_counts(matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0))
            detail = {"confusion": Confusion(classes, matrix)}
        else:
            scores = scores_from_counts(*totals["counts"])
            commonest = sorted(totals["mistakes"].items(), key=lambda item: (-item[1], item[0]))[:_LISTED_MISTAKES]
            rows = [(classes[truth], classes[predicted], count) for (truth, predicted), count in commonest]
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
            rows = torch.cat([truth, predicted]).cpu()
            captions = ["+".join(classes[index] for index in row.nonzero()[:, 0]) or "-" for row in rows]
            numbers = [captions.index(caption) for caption in captions]
            sheet = prediction_sheet(_views(self, images), numbers[: len(images)], numbers[len(images) :], captions)
            sheet.save(self.picture_path("first_batch"))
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
