"""Scoring a classifier."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from engines import Confusion, EvalFunc, Metrics, Table, Task, Totals
from funcs.confusion import class_scores, confusion_matrix, mean_of_defined
from funcs.image.pictures import prediction_sheet


class ScoreClasses(EvalFunc[Task]):
    def score(self, model: Any, batch: tuple[Tensor, Tensor], indices: Sequence[int]) -> Totals:
        images, labels = batch
        classes = self.task.facts["classes"]
        logits = model(images).float()
        predicted = logits.argmax(dim=1)
        if indices[0] == 0:
            prediction_sheet(images, labels.tolist(), predicted.tolist(), classes).save(
                self.picture_path("first_batch")
            )
        return {
            "loss": F.cross_entropy(logits, labels, reduction="sum"),
            "confusion": confusion_matrix(labels, predicted, len(classes)),
        }

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        classes, scores = self.task.facts["classes"], class_scores(totals["confusion"])
        rows = list(zip(classes, scores.support, scores.precision, scores.recall, scores.f1, strict=True))
        return {
            "accuracy": scores.accuracy,
            "balanced_accuracy": mean_of_defined(scores.recall),
            "loss": totals["loss"] / num_samples,
            "per_class": Table(["class", "images", "precision", "recall", "f1"], rows),
            "confusion": Confusion(classes, totals["confusion"]),
        }
