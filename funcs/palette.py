"""A distinct colour per class, and labels drawn with it."""

import colorsys

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Strong hues first, so that tasks with few classes get the colours that are easiest to tell apart.
_FIRST_COLOURS = (
    (40, 110, 220), (245, 130, 30), (50, 170, 70), (220, 40, 50), (150, 80, 200), (250, 220, 40), (50, 210, 220),
    (240, 110, 200), (140, 85, 40), (170, 235, 90), (10, 110, 110), (255, 190, 160), (30, 40, 130), (120, 10, 50),
    (190, 180, 255), (110, 120, 10), (170, 250, 210), (200, 0, 150), (255, 245, 190), (20, 70, 30),
)  # fmt: skip
_GOLDEN_TURN = 0.6180339887498949


def class_colours(num_classes: int) -> NDArray[np.uint8]:
    """(num_classes, 3) RGB. A class keeps its colour whatever the count, and none is grey, black or white."""
    colours = np.empty((num_classes, 3), np.uint8)
    for index in range(num_classes):
        if index < len(_FIRST_COLOURS):
            colours[index] = _FIRST_COLOURS[index]
        else:
            saturation, value = (0.9, 0.65, 0.45)[index % 3], (0.95, 0.6, 0.8, 0.45, 0.7)[index % 5]
            colours[index] = np.rint(255 * np.array(colorsys.hsv_to_rgb(index * _GOLDEN_TURN % 1, saturation, value)))
    return colours


def blend_labels(
    picture: ArrayLike,
    labels: ArrayLike,
    colours: NDArray[np.uint8],
    opacity: float = 0.5,
    background: int | None = None,
) -> NDArray[np.uint8]:
    """(H, W) labels over a 0..255 picture, (H, W, 3) or grey (H, W), as (H, W, 3) RGB.

    The picture shows unchanged under the `background` class and under labels outside the palette.
    """
    ids, pixels = np.asarray(labels), np.asarray(picture)
    blended = np.array(np.dstack([pixels] * 3) if pixels.ndim == 2 else pixels, np.uint8)
    shown = (ids >= 0) & (ids < len(colours))
    if background is not None:
        shown &= ids != background
    tint = colours[ids[shown].astype(np.intp)]
    blended[shown] = np.rint(np.float32(1 - opacity) * blended[shown] + np.float32(opacity) * tint)
    return blended
