"""Small copies of a picture's pixels, classes and scores, put together from its blocks."""

from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray

from data.formats.rasters import Box, Size, cut, moved
from data.image.pictures import Picture, as_array, as_shown, scaled
from data.segmentation.masks import IGNORED
from funcs.segmentation.prediction import Block


def fitted(size: Size, side: int) -> Size:
    return scaled(size, min(side / max(size), 1))


def shown(picture: Picture, box: Box, size: Size) -> NDArray[np.uint8]:
    """(h, w, 3)."""
    pixels = np.empty((size[1], size[0], 3), np.uint8)
    for x, y, x_end, y_end in cut((0, 0, *size), 512):
        planes = picture.planes(moved((x, y, x_end, y_end), (0, 0, *size), box), (x_end - x, y_end - y))
        pixels[y:y_end, x:x_end] = as_shown(as_array(planes))
    return pixels


class ClassMap:
    """The classes of `box` at `size`, by nearest neighbour."""

    def __init__(self, box: Box, size: Size) -> None:
        self.classes = np.full(size[::-1], IGNORED, np.uint8)
        self._xs, self._ys = (
            box[axis] + ((np.arange(count) + 0.5) * (box[axis + 2] - box[axis]) / count).astype(int)
            for axis, count in enumerate(size)
        )

    def add(self, box: Box, classes: NDArray[np.uint8]) -> None:
        columns, rows = slice(*np.searchsorted(self._xs, box[::2])), slice(*np.searchsorted(self._ys, box[1::2]))
        self.classes[rows, columns] = classes[self._ys[rows] - box[1]][:, self._xs[columns] - box[0]]


class ScoreMap:
    """A whole picture's probabilities at `size`."""

    def __init__(self, count: int, whole: Size, size: Size) -> None:
        self.scores: NDArray[Any] = np.zeros((count, size[1], size[0]), np.float16)
        self._whole, self._small = (0, 0, *whole), (0, 0, *size)

    def add(self, block: Block) -> None:
        x, y, x_end, y_end = moved(block.box, self._whole, self._small)
        if x < x_end and y < y_end:
            scores, shape = block.scores, (y_end - y, x_end - x)
            if scores.shape[1:] != shape:
                scores = F.interpolate(scores[None], shape, mode="bilinear", antialias=True)[0]
            self.scores[:, y:y_end, x:x_end] = scores.half().cpu().numpy()
