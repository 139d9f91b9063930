"""Bird's-eye pictures of labelled point clouds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

BACKGROUND = (18, 18, 24)
UNLABELLED = (90, 90, 90)
_TEXT = (230, 230, 230)
_MAX_POINTS = 2_000_000  # several for each pixel; larger clouds are thinned
_LINE = 18  # pixels
_LEGEND_COLUMN = 150


def birds_eye(
    xyz: NDArray[Any],
    panels: Mapping[str, NDArray[Any]],
    classes: Sequence[str],
    colours: NDArray[np.uint8],
    size: int = 640,
    dot: int | None = None,
) -> Image.Image:
    """The (N, 3) cloud from above (x right, y up), once for each of `panels` (title -> (N,) labels), with a legend.

    A pixel shows its highest point. Label `i` is drawn in `colours[i]`, and labels outside `classes` in grey. `size`
    is a panel's longer side and `dot` a point's side, in pixels; by default sparse clouds get larger dots.
    """
    shown = np.arange(0, len(xyz), len(xyz) // _MAX_POINTS + 1)
    shown = shown[np.isfinite(xyz[shown]).all(axis=1)]
    shown = shown[np.argsort(xyz[shown, 2], kind="stable")]
    if dot is None:
        dot = int(np.clip(0.7 * size / np.sqrt(len(shown) + 1), 1, 4))
    top = _highest_points(xyz[shown, :2].astype(np.float64), size, dot)
    lookup = np.array([*colours[: len(classes)], UNLABELLED, BACKGROUND], dtype=np.uint8)

    images, present = {}, set()
    for title, labels in panels.items():
        drawn = labels[shown].astype(np.int64)
        drawn[(drawn < 0) | (drawn >= len(classes))] = len(classes)
        present.update(np.unique(drawn).tolist())
        images[title] = Image.fromarray(lookup[np.append(drawn, len(classes) + 1)[top]])
    return _sheet(images, [(name, tuple(lookup[i].tolist())) for i, name in enumerate(classes) if i in present])


def _highest_points(xy: NDArray[np.float64], size: int, dot: int) -> NDArray[np.int64]:
    """(H, W) index of the last point that covers each pixel, or -1."""
    if not len(xy):
        return np.full((size, size), -1)
    # A few far returns would otherwise shrink the scene to a speck.
    low, high = np.quantile(xy, [0.005, 0.995], axis=0)
    low, high = low - 0.03 * (high - low), high + 0.03 * (high - low)
    pixels_per_unit = (size - 1) / max((high - low).max(), 1e-6)
    width, height = np.rint((high - low) * pixels_per_unit).astype(int) + 1
    inside = np.flatnonzero(((xy >= low) & (xy <= high)).all(axis=1))
    columns, rows = np.rint((xy[inside] - low) * pixels_per_unit).astype(int).T
    top = np.full((height, width), -1)
    for down, right in np.ndindex(dot, dot):
        np.maximum.at(top, (np.minimum(rows + down, height - 1), np.minimum(columns + right, width - 1)), inside)
    return top[::-1]


def _sheet(panels: Mapping[str, Image.Image], legend: Sequence[tuple[str, tuple[int, ...]]]) -> Image.Image:
    width = max(_LEGEND_COLUMN, *(panel.width for panel in panels.values()))
    legend_top = max(panel.height for panel in panels.values()) + 2 * _LINE
    columns = width * len(panels) // _LEGEND_COLUMN
    sheet = Image.new("RGB", (width * len(panels), legend_top + _LINE * -(-len(legend) // columns) + 4), BACKGROUND)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for index, (title, panel) in enumerate(panels.items()):
        sheet.paste(panel, (index * width, _LINE + 6))
        draw.text((index * width + 8, 4), title, _TEXT, font)
    for index, (name, colour) in enumerate(legend):
        left, top = 8 + _LEGEND_COLUMN * (index % columns), legend_top + _LINE * (index // columns)
        draw.rectangle((left, top + 2, left + 11, top + 13), colour)
        draw.text((left + 17, top), name, _TEXT, font)
    return sheet
