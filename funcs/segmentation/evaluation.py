"""Pixel scores of whole photos, at the masks' own size."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from data.formats.rasters import size_of
from data.segmentation.samples import MaskedPhoto
from engines import EvalFunc, Metrics, Totals
from funcs.confusion import confusion_matrix, iou_summary
from funcs.palette import blend_labels
from funcs.segmentation.inference import mask_colours
from funcs.segmentation.prediction import BlockPredictor
from funcs.segmentation.previews import ClassMap, fitted, shown
from funcs.segmentation.settings import SegmentSettings

_PICTURES = 4
_PANEL_SIDE = 400


def ignored_classes(settings: SegmentSettings, facts: Mapping[str, Any]) -> Sequence[int]:
    """`task.ignore_labels` are classes only where the masks' values are."""
    return () if facts["colours"] or settings.label_ids else settings.ignore_labels


class PixelScores(EvalFunc[Any]):
    def score(self, model: Any, batch: list[MaskedPhoto], indices: Sequence[int]) -> Totals:
        predictor = BlockPredictor.of(self.task, self.task.with_cache(model))
        count = len(self.task.facts["class_names"])
        matrix = torch.zeros(count, count, dtype=torch.int64)
        for index, photo in zip(indices, batch, strict=True):
            size = fitted(size_of(photo.box), _PANEL_SIDE)
            panels = ClassMap(photo.box, size), ClassMap(photo.box, size)
            pieces = (piece for block in predictor.blocks(photo.picture, photo.box) for piece in block.classes())
            for box, predicted in pieces:
                truth, predicted = photo.classes(box), predicted.cpu()
                matrix += confusion_matrix(torch.tensor(truth), predicted, count)
                panels[0].add(box, truth)
                panels[1].add(box, predicted.numpy())
            if index < _PICTURES:
                sheet = self._draw(shown(photo.picture, photo.box, size), *(panel.classes for panel in panels))
                sheet.save(self.picture_path(f"photo_truth_prediction_{index}"))
        return {"confusion": matrix}

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        ignored = ignored_classes(self.task.settings, self.task.facts)
        metrics = iou_summary(totals["confusion"], self.task.facts["class_names"], ("pixels", "iou", "f1"), ignored)
        return {"pixel_accuracy" if name == "accuracy" else name: value for name, value in metrics.items()}

    def _draw(self, plain: NDArray[np.uint8], *masks: NDArray[np.uint8]) -> Image.Image:
        sheet = np.hstack([plain, *(blend_labels(plain, mask, mask_colours(self.task.facts)) for mask in masks)])
        times = max(_PANEL_SIDE // max(plain.shape[:2]), 1)
        return Image.fromarray(sheet.repeat(times, axis=0).repeat(times, axis=1))
