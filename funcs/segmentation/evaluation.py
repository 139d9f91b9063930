"""Pixel scores of whole photos, at the masks' own size."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from engines import EvalFunc, Metrics, Task, Totals
from funcs.confusion import confusion_matrix, iou_summary
from funcs.palette import blend_labels
from funcs.segmentation.inference import labels_at, mask_colours, probabilities
from funcs.segmentation.settings import SegmentSettings

_PICTURES = 4
_PANEL_SIDE = 400


def ignored_classes(settings: SegmentSettings, facts: Mapping[str, Any]) -> Sequence[int]:
    """`task.ignore_labels` are classes only where the masks' values are."""
    return () if facts["colours"] or settings.label_ids else settings.ignore_labels


class PixelScores(EvalFunc[Task]):
    def score(self, model: Any, batch: list[tuple[Tensor, Tensor]], indices: Sequence[int]) -> Totals:
        matrices = []
        for index, (photo, mask) in zip(indices, batch, strict=True):
            labels = labels_at(probabilities(self.task, model, photo), mask.shape)
            matrices.append(confusion_matrix(mask, labels, len(self.task.facts["class_names"])))
            if index < _PICTURES:
                self._draw(photo, mask, labels).save(self.picture_path(f"photo_truth_prediction_{index}"))
        return {"confusion": sum(matrices)}

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        ignored = ignored_classes(self.task.settings, self.task.facts)
        metrics = iou_summary(totals["confusion"], self.task.facts["class_names"], ("pixels", "iou", "f1"), ignored)
        return {"pixel_accuracy" if name == "accuracy" else name: value for name, value in metrics.items()}

    def _draw(self, photo: Tensor, *masks: Tensor) -> Image.Image:
        height, width = (max(side * _PANEL_SIDE // max(photo.shape[1:]), 1) for side in photo.shape[1:])
        plain = np.asarray(Image.fromarray(photo.permute(1, 2, 0).cpu().numpy()).resize((width, height)))
        small = [
            Image.fromarray(mask.cpu().numpy()).resize((width, height), Image.Resampling.NEAREST) for mask in masks
        ]
        panels = [blend_labels(plain, np.asarray(mask), mask_colours(self.task.facts)) for mask in small]
        return Image.fromarray(np.hstack([plain, *panels]))
