"""A photo's mask, overlay and score map."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from data.formats.images import read_rgb
from data.segmentation.orientation import as_stored, exif_orientation
from data.segmentation.samples import as_tensor
from engines import Outputs, Task, UserError
from funcs.palette import blend_labels, class_colours
from funcs.segmentation.settings import SegmentSettings
from models.segmentation.segmenter import PIXELS_PER_FORWARD, stacked_probabilities

MAX_SCORES = 10**9  # classes times pixels: 4 GB

Loaded = tuple[Path | None, Image.Image]  # no path for a photo that was given in memory


def mask_colours(facts: Mapping[str, Any]) -> NDArray[np.uint8]:
    """The training masks' own, if they had any."""
    return np.array(facts["colours"] or class_colours(len(facts["class_names"])), np.uint8)


@dataclass
class PhotoSegmenter:
    model: Any
    settings: SegmentSettings
    facts: Mapping[str, Any]
    device: torch.device

    @classmethod
    def of(cls, task: Task, model: Any) -> "PhotoSegmenter":
        return cls(model, task.settings, task.facts, task.device)

    def probabilities(self, photos: Sequence[Tensor]) -> Iterator[Tensor]:
        """(C, h, w) for each (3, h, w) uint8 photo, which `task.scale` has been applied to."""
        settings, classes = self.settings, len(self.facts["class_names"])
        tile = settings.tile or (settings.crop if settings.backbone else 1024)
        overlap = int(tile * settings.tile_overlap)
        for (height, width), group in groupby(photos, lambda photo: photo.shape[1:]):
            if classes * height * width > MAX_SCORES:
                raise UserError(
                    f"{classes} classes at {width}×{height} pixels are over the limit of {MAX_SCORES:,} scores. "
                    "Cut the photo into parts, or train with a lower task.scale."
                )
            for stack in torch.stack(list(group)).split(max(PIXELS_PER_FORWARD // (height * width), 1)):
                yield from stacked_probabilities(
                    self.model, stack.to(self.device), tile, overlap, fixed_size=bool(settings.backbone)
                )

    def stored_scores(self, scores: Tensor, path: Path | None) -> NDArray[np.float16]:
        """Over the photo's stored pixels, without its EXIF rotation, because camera poses refer to those."""
        shrink = self.settings.inference.score_max_side / max(scores.shape[1:])
        if shrink < 1:
            size = [max(round(side * shrink), 1) for side in scores.shape[1:]]
            scores = F.interpolate(scores[None], size, mode="bilinear", antialias=True)[0]
        orientation = exif_orientation(path) if path and self.settings.upright else 1
        return np.ascontiguousarray(as_stored(scores.half().cpu().numpy(), orientation))

    def segment(self, loaded: Sequence[Loaded], outputs: Sequence[Outputs]) -> list[dict[str, Any]]:
        all_scores = self.probabilities([as_tensor(photo, self.settings.scale) for _, photo in loaded])
        return [self._write(*item, scores, out) for item, scores, out in zip(loaded, all_scores, outputs, strict=True)]

    def _write(self, path: Path | None, photo: Image.Image, scores: Tensor, outputs: Outputs) -> dict[str, Any]:
        labels, names = labels_at(scores, (photo.height, photo.width)).cpu().numpy(), self.facts["class_names"]
        colours, wanted = mask_colours(self.facts), self.settings.inference.outputs
        if "mask" in wanted:
            mask = Image.fromarray(labels)
            mask.putpalette(colours.tobytes())
            outputs.write("mask", ".png", mask.save)
        if "overlay" in wanted:
            overlay = partial(blend_labels, np.asarray(photo), labels, colours)
            outputs.write("overlay", ".jpg", lambda target: Image.fromarray(overlay()).save(target, quality=90))
        if "scores" in wanted:
            outputs.write("scores", ".npy", partial(np.save, arr=self.stored_scores(scores, path)))
        shares = np.bincount(labels.ravel(), minlength=len(names)) / labels.size
        return {
            "width": photo.width,
            "height": photo.height,
            "class_shares": dict(zip(names, shares.tolist(), strict=True)),
        }


def labels_at(scores: Tensor, size: tuple[int, ...]) -> Tensor:
    """(H, W) uint8. Enlarges one class at a time, since all of them at full size may not fit in memory."""
    best = torch.full(size, -1.0, device=scores.device)
    labels = torch.zeros(size, dtype=torch.uint8, device=scores.device)
    for index, plane in enumerate(scores):
        resized = plane if plane.shape == size else F.interpolate(plane[None, None], size, mode="bilinear")[0, 0]
        labels.masked_fill_(resized > best, index)
        best = torch.maximum(best, resized)
    return labels


def probabilities(task: Task, model: Any, photo: Tensor) -> Tensor:
    """(C, h, w) for a (3, h, w) uint8 photo that `task.scale` has been applied to."""
    return next(PhotoSegmenter.of(task, model).probabilities([photo]))


@torch.no_grad()
def score_map(task: Task, model: Any, path: Path) -> NDArray[np.float16]:
    """What inference saves as the photo's `scores`."""
    photo = as_tensor(read_rgb(path, task.settings.upright), task.settings.scale)
    return PhotoSegmenter.of(task, model).stored_scores(probabilities(task, model, photo), path)
