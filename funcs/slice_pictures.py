"""Pictures of volumes: three planes through a point, with labels on top, and captioned sheets of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from data.formats.scans import Grid, Reorientation
from funcs.palette import blend_labels, class_colours

_CAPTION_HEIGHT = 16
_GAP = 4


def three_planes(
    image: NDArray[Any],
    grid: Grid,
    classes: NDArray[Any] | None = None,
    centre: Sequence[float] | None = None,
    size: int = 192,
    window: tuple[float, float] | None = None,
) -> Image.Image:
    """Sagittal, coronal and axial slices of a (*grid.shape) image in true proportions; the one plane of a 2D image.

    The subject's right is on the right. `classes` are 0 for background and 1, 2 ... otherwise. `centre` is an index of
    `grid`, by default `centre_of(classes)`. `size` is the longest side in pixels, and `window` the values shown as
    black and white, by default percentiles of the slices.
    """
    if classes is None:
        classes = np.zeros(image.shape, np.uint8)
    if centre is None:
        centre = centre_of(classes)
    planes = list(zip(_planes(image, grid, centre), _planes(classes, grid, centre), strict=True))
    low, high = window or np.percentile(np.concatenate([grey.ravel() for (grey, _), _ in planes]), [0.5, 99.5])
    pixels_per_mm = size / max(grid.shape * grid.spacing)
    colours = np.roll(class_colours(int(classes.max()) + 1), 1, axis=0)  # class 1 takes the first colour
    tiles = []
    for (grey, extent), (labels, _) in planes:
        shaded = np.clip((grey.astype(np.float32) - low) / ((high - low) or 1), 0, 1) * 255
        tile = Image.fromarray(blend_labels(shaded, labels, colours, opacity=0.4, background=0))
        width, height = np.maximum(1, np.rint(extent * pixels_per_mm)).astype(int)
        tiles.append(tile.resize((width, height), Image.Resampling.NEAREST))
    strip = Image.new("RGB", (sum(tile.width + _GAP for tile in tiles) - _GAP, max(tile.height for tile in tiles)))
    left = 0
    for tile in tiles:
        strip.paste(tile, (left, (strip.height - tile.height) // 2))
        left += tile.width + _GAP
    return strip


def centre_of(classes: NDArray[Any]) -> list[float]:
    """Along each axis, the median index of the foreground; the middle when there is none."""
    foreground = classes > 0
    centre = []
    for axis, side in enumerate(classes.shape):
        running = foreground.sum(axis=tuple(other for other in range(classes.ndim) if other != axis)).cumsum()
        centre.append(float(np.searchsorted(running, running[-1] / 2) if running[-1] else side // 2))
    return centre


def captioned_sheet(panels: Sequence[tuple[str, Image.Image]], columns: int = 1) -> Image.Image:
    """Pictures in rows of `columns`, each under its caption."""
    width = max(picture.width for _, picture in panels) + 2 * _GAP
    height = max(picture.height for _, picture in panels) + _CAPTION_HEIGHT + _GAP
    sheet = Image.new("RGB", (width * min(columns, len(panels)), height * -(-len(panels) // columns)))
    draw = ImageDraw.Draw(sheet)
    for index, (caption, picture) in enumerate(panels):
        left, top = index % columns * width + _GAP, index // columns * height
        draw.text((left, top + 2), caption, fill="white")
        sheet.paste(picture, (left, top + _CAPTION_HEIGHT))
    return sheet


def _planes(array: NDArray[Any], grid: Grid, centre: Sequence[float]) -> list[tuple[NDArray[Any], NDArray[np.float64]]]:
    """Each plane as (rows, columns) with its (width, height) in millimetres."""
    if array.ndim == 2:
        return [(np.rot90(array), grid.shape * grid.spacing)]
    upright = Reorientation(grid, "RAS")
    point = np.rint(grid.indices_in(upright.grid) @ [*centre, 1]).astype(int)
    extent = upright.grid.shape * upright.grid.spacing
    turned = upright.view(array)
    point = np.clip(point[:3], 0, np.array(turned.shape) - 1)
    return [(np.rot90(np.moveaxis(turned, axis, 0)[point[axis]]), np.delete(extent, axis)) for axis in range(3)]
