"""Scores over every labelled point of a split, by each benchmark's own rule."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from data.lidar.scan import Case
from engines import EvalFunc, Metrics, Totals
from funcs.confusion import class_scores, confusion_matrix, iou_summary, mean_of_defined
from funcs.lidar.pictures import save_picture
from funcs.lidar.prediction import Labeller, predict

_PICTURED_CASES = 2


class PointScores(EvalFunc[Labeller]):
    """A class that is in neither the truth nor the prediction is left out of `miou`: nuScenes' rule."""

    empty_class_iou: ClassVar[float] = float("nan")

    def score(self, model: Any, batch: Sequence[Case], indices: Sequence[int]) -> Totals:
        settings, classes = self.task.settings, self.task.label_map.names
        variants = {"plain": False, "tta": True} if settings.inference.tta else {"plain": False}
        totals = {name: torch.zeros(len(classes) + 1, len(classes) + 1, dtype=torch.int64) for name in variants}
        for index, case in zip(indices, batch, strict=True):
            truth = np.concatenate([scan.labels[own] for scan, own in case.pieces])
            for name, tta in variants.items():
                found = [predict(model, settings, classes, piece, tta) for piece in case.pieces]
                predicted = torch.from_numpy(np.concatenate(found))
                totals[name] += confusion_matrix(torch.from_numpy(truth), predicted, len(classes) + 1)
            if settings.inference.pictures and index < _PICTURED_CASES:
                scan = case.pieces[0].scan.select(case.pieces[0].own)
                panels: dict[str, NDArray[Any]] = {"truth": scan.labels, "prediction": found[0]}
                save_picture(self.picture_path(f"case_{index}"), scan.xyz, panels, classes)
        return totals

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        metrics = self.metrics(totals["plain"], self.task.label_map.names)
        if "tta" in totals:
            with_tta = self.metrics(totals["tta"], self.task.label_map.names)
            metrics |= {f"{name}_tta": value for name, value in with_tta.items()}
        return metrics

    @classmethod
    def metrics(cls, matrix: NDArray[np.int64], classes: Sequence[str]) -> dict[str, Any]:
        """`matrix` is indexed [truth, prediction] by train id. Row 0 is dropped, and column 0 counts as misses."""
        labelled = np.roll(matrix[1:], -1, axis=1)
        scores = class_scores(labelled)
        summary = iou_summary(labelled, classes, ("iou", "precision", "recall", "points"), (), cls.empty_class_iou)
        return {"miou": summary["miou"], "miou_present": mean_of_defined(scores.iou[scores.support > 0])} | summary


class SemanticKittiScores(PointScores):
    """The mean is over all classes, and an empty one scores 0."""

    empty_class_iou = 0.0


class WaymoScores(PointScores):
    """The mean is over all classes, and an empty one scores 1."""

    empty_class_iou = 1.0
