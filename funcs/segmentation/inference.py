"""A picture's mask, overlay and score map."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from data.formats.images import MAX_PIXELS
from data.formats.orientation import as_stored, exif_orientation
from data.formats.rasters import Box, Size, class_raster
from data.image.pictures import Photo, Picture, scaled
from data.segmentation.masks import IGNORED
from engines import Outputs
from funcs.palette import blend_labels, class_colours
from funcs.segmentation.prediction import Block, BlockPredictor
from funcs.segmentation.previews import ClassMap, ScoreMap, fitted, shown

_RASTER_OVERLAY_SIDE = 2048


class Loaded(NamedTuple):
    picture: Picture
    orientation: int = 1  # the EXIF turn that reading has applied


def load(task: Any, path: Path, page: int | None = None) -> Loaded:
    picture = task.bands.open(path, page, task.settings.upright)
    is_turned = task.settings.upright and not picture.place
    return Loaded(picture, exif_orientation(path, page) if is_turned else 1)


def mask_colours(facts: Mapping[str, Any]) -> NDArray[np.uint8]:
    """The training masks' own, if they had any."""
    return np.array(facts["colours"] or class_colours(len(facts["class_names"])), np.uint8)


def segment(task: Any, model: Any, loaded: Sequence[Loaded], outputs: Sequence[Outputs]) -> list[dict[str, Any]]:
    all_blocks = BlockPredictor.of(task, model).blocks_of_each([each.picture for each in loaded])
    return [_write(task, *each) for each in zip(loaded, all_blocks, outputs, strict=True)]


@torch.no_grad()
def score_map(task: Any, model: Any, path: Path) -> NDArray[np.float16]:
    """What inference saves as the photo's `scores`."""
    picture, orientation = load(task, path)
    scores = ScoreMap(len(task.facts["class_names"]), picture.size, _score_size(task, picture))
    for block in BlockPredictor.of(task, model).blocks(picture):
        scores.add(block)
    return np.ascontiguousarray(as_stored(scores.scores, orientation))


def _score_size(task: Any, picture: Picture) -> Size:
    return fitted(scaled(picture.size, task.settings.scale), task.settings.inference.score_max_side)


def _write(task: Any, loaded: Loaded, blocks: Iterator[Block], outputs: Outputs) -> dict[str, Any]:
    (picture, orientation), names, colours = loaded, task.facts["class_names"], mask_colours(task.facts)
    whole, wanted = (0, 0, *picture.size), task.settings.inference.outputs
    is_tiff = bool(picture.place) or math.prod(picture.size) > MAX_PIXELS
    sizes = {
        "mask": picture.size,
        "overlay": picture.size if isinstance(picture, Photo) else fitted(picture.size, _RASTER_OVERLAY_SIDE),
        "scores": _score_size(task, picture),
    }
    scores = ScoreMap(len(names), picture.size, sizes["scores"]) if "scores" in wanted else None
    maps = {sizes[kind]: ClassMap(whole, sizes[kind]) for kind in wanted if not (kind == "mask" and is_tiff)}
    writers: list[Callable[[Box, NDArray[np.uint8]], None]] = [each.add for each in maps.values()]
    counts = np.zeros(IGNORED + 1, np.int64)
    with ExitStack() as stack:
        if is_tiff and "mask" in wanted:
            target = class_raster(outputs.path("mask", ".tif"), picture.size, picture.place, colours, IGNORED)
            writers.append(stack.enter_context(target))
        for block in outputs.progress(blocks, unit="block") if max(picture.size) > _RASTER_OVERLAY_SIDE else blocks:
            if scores:
                scores.add(block)
            for box, predicted in block.classes():
                classes = predicted.cpu().numpy()
                if (valid := picture.valid(box)) is not None:
                    classes[~valid] = IGNORED
                counts += np.bincount(classes.ravel(), minlength=IGNORED + 1)
                for write in writers:
                    write(box, classes)

    if "mask" in wanted and not is_tiff:
        mask = Image.fromarray(maps[picture.size].classes)
        mask.putpalette(colours.tobytes())
        if counts[IGNORED]:  # Pillow stores only as many bits as the palette needs
            mask.putpalette(colours.tobytes().ljust(768, b"\0"))
            mask.info["transparency"] = IGNORED
        outputs.write("mask", ".png", mask.save)
    if "overlay" in wanted:
        size = sizes["overlay"]
        plain = np.asarray(picture.image) if isinstance(picture, Photo) else shown(picture, whole, size)
        overlay = partial(blend_labels, plain, maps[size].classes, colours)
        outputs.write("overlay", ".jpg", lambda target: Image.fromarray(overlay()).save(target, quality=90))
    if scores:
        scores.scores[:, maps[sizes["scores"]].classes == IGNORED] = 0
        # Over the stored pixels, without the EXIF rotation, because camera poses refer to those.
        outputs.write(
            "scores", ".npy", partial(np.save, arr=np.ascontiguousarray(as_stored(scores.scores, orientation)))
        )
    shares = counts[: len(names)] / max(counts[:IGNORED].sum(), 1)
    line = {
        "width": picture.size[0],
        "height": picture.size[1],
        "class_shares": dict(zip(names, shares.tolist(), strict=True)),
    }
    return line | ({"no_data_share": counts[IGNORED] / counts.sum()} if counts[IGNORED] else {})
