"""Pixel scores of whole photos, at the masks' own size."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from torch import Tensor

from engines import Confusion, EvalFunc, Metrics, Table, Totals
from funcs.confusion import class_scores, confusion_matrix, mean_of_defined
from funcs.palette import blend_labels
from funcs.segmentation.inference import labels_at, probabilities

if TYPE_CHECKING:
    from funcs.segmentation.task import SegmentTask  # noqa: F401

_PICTURES = 4
_PANEL_SIDE = 400


class PixelScores(EvalFunc["SegmentTask"]):
    def score(self, model: Any, batch: list[tuple[Tensor, Tensor]], indices: Sequence[int]) -> Totals:
        matrices = []
        for index, (photo, mask) in zip(indices, batch, strict=True):
            labels = labels_at(probabilities(self.task, model, photo), mask.shape)
            matrices.append(confusion_matrix(mask, labels, len(self.task.facts["class_names"])))
            if index < _PICTURES:
                self._draw(photo, mask, labels).save(self.picture_path(f"photo_truth_prediction_{index}"))
        return {"confusion": sum(matrices)}

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        names, scores = self.task.facts["class_names"], class_scores(totals["confusion"])
        kept = [index for index in range(len(names)) if index not in self.task.ignored_classes]
        return {
            "miou": mean_of_defined(scores.iou[kept]),
            "mf1": mean_of_defined(scores.f1[kept]),
            "pixel_accuracy": scores.accuracy,
            "per_class": Table(
                ["class", "pixels", "iou", "f1"],
                [[names[i], int(scores.support[i]), scores.iou[i], scores.f1[i]] for i in kept],
            ),
            "confusion": Confusion(names, totals["confusion"]),
        }

    def _draw(self, photo: Tensor, *masks: Tensor) -> Image.Image:
        height, width = (max(side * _PANEL_SIDE // max(photo.shape[1:]), 1) for side in photo.shape[1:])
        plain = np.asarray(Image.fromarray(photo.permute(1, 2, 0).cpu().numpy()).resize((width, height)))
        small = [
            Image.fromarray(mask.cpu().numpy()).resize((width, height), Image.Resampling.NEAREST) for mask in masks
        ]
        panels = [blend_labels(plain, np.asarray(mask), self.task.colours) for mask in small]
        return Image.fromarray(np.hstack([plain, *panels]))
