"""A photo's mask, overlay and score map."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import ExifTags, Image
from torch import Tensor

from data.image_files import read_rgb
from data.segmentation.samples import as_tensor
from engines import Outputs, UserError
from funcs.palette import blend_labels
from models.segmentation.segmenter import tiled_probabilities

if TYPE_CHECKING:
    from funcs.segmentation.task import SegmentTask

MAX_SCORES = 10**9  # classes times pixels: 4 GB

# EXIF orientation -> what undoes it on an upright (C, H, W) map: the axes to flip, then whether to swap them.
_TO_STORED = {
    2: ([2], False), 3: ([1, 2], False), 4: ([1], False), 5: ([], True), 6: ([2], True), 7: ([1, 2], True),
    8: ([1], True),
}  # fmt: skip


def probabilities(task: "SegmentTask", model: Any, photo: Tensor) -> Tensor:
    """(C, h, w) for a (3, h, w) uint8 photo that `task.scale` has been applied to."""
    settings, (height, width) = task.settings, photo.shape[1:]
    if (classes := len(task.facts["class_names"])) * height * width > MAX_SCORES:
        raise UserError(
            f"{classes} classes at {width}×{height} pixels are over the limit of {MAX_SCORES:,} scores. "
            "Cut the photo into parts, or train with a lower task.scale."
        )
    tile = settings.tile or (settings.crop if settings.backbone else 1024)
    overlap = int(tile * settings.tile_overlap)
    return tiled_probabilities(model, photo.to(task.device), tile, overlap, fixed_size=bool(settings.backbone))


def labels_at(scores: Tensor, size: tuple[int, ...]) -> Tensor:
    """(H, W) uint8. Enlarges one class at a time, since all of them at full size may not fit in memory."""
    best = torch.full(size, -1.0, device=scores.device)
    labels = torch.zeros(size, dtype=torch.uint8, device=scores.device)
    for index, plane in enumerate(scores):
        resized = plane if plane.shape == size else F.interpolate(plane[None, None], size, mode="bilinear")[0, 0]
        labels.masked_fill_(resized > best, index)
        best = torch.maximum(best, resized)
    return labels


@torch.no_grad()
def score_map(task: "SegmentTask", model: Any, path: Path) -> NDArray[np.float16]:
    """What inference saves as the photo's `scores`."""
    photo = as_tensor(read_rgb(path, task.settings.upright), task.settings.scale)
    return _as_stored(task, probabilities(task, model, photo), path)


def _as_stored(task: "SegmentTask", scores: Tensor, path: Path) -> NDArray[np.float16]:
    """Over the photo's stored pixels, without its EXIF rotation, because camera poses refer to those."""
    shrink = task.settings.score_max_side / max(scores.shape[1:])
    if shrink < 1:
        size = [max(round(side * shrink), 1) for side in scores.shape[1:]]
        scores = F.interpolate(scores[None], size, mode="bilinear", antialias=True)[0]
    if task.settings.upright:
        with Image.open(path) as image:
            axes, swap = _TO_STORED.get(image.getexif().get(ExifTags.Base.Orientation, 1), ([], False))
        scores = scores.flip(axes).mT if swap else scores.flip(axes)
    return scores.half().contiguous().cpu().numpy()


def segment_photo(task: "SegmentTask", model: Any, path: Path, photo: Image.Image, outputs: Outputs) -> dict[str, Any]:
    scores = probabilities(task, model, as_tensor(photo, task.settings.scale))
    labels, names = labels_at(scores, (photo.height, photo.width)).cpu().numpy(), task.facts["class_names"]
    if "mask" in task.settings.outputs:
        mask = Image.fromarray(labels)
        mask.putpalette(task.colours.tobytes())
        mask.save(outputs.path("mask", ".png"))
    if "overlay" in task.settings.outputs:
        overlay = blend_labels(np.asarray(photo), labels, task.colours)
        Image.fromarray(overlay).save(outputs.path("overlay", ".jpg"), quality=90)
    if "scores" in task.settings.outputs:
        np.save(outputs.path("scores", ".npy"), _as_stored(task, scores, path))
    shares = np.bincount(labels.ravel(), minlength=len(names)) / labels.size
    return {
        "width": photo.width,
        "height": photo.height,
        "class_shares": dict(zip(names, shares.tolist(), strict=True)),
    }
