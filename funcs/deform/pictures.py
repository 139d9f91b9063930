"""Before-and-after pictures of a registration, and sheets of an image's variants."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from data.deform.image_files import PictureGrid
from data.deform.pairs import Pair
from data.deform.scans import Scan
from data.deform.transforms import Transform
from data.formats.scans import Grid
from funcs.slice_pictures import captioned_sheet, centre_of, three_planes

PICTURED_VARIANTS = 7
CHECKERS_PER_SIDE = 10


def registration_picture(pair: Pair, stages: Mapping[str, Transform]) -> Image.Image:
    """The images and labels, the differences from the fixed image, and a chequerboard under the field."""
    fixed, moving, grid = pair.fixed, pair.moving, pair.fixed.grid
    fixed_classes, moving_classes = _as_classes(fixed, moving)
    before, after = (_warped(moving, moving_classes, stages[stage]) for stage in ("unregistered", "final"))
    centre = centre_of(after[1] if fixed.labels is None else fixed_classes)

    def panel(image: NDArray[Any], classes: NDArray[Any] | None = None, white: float = 1) -> Image.Image:
        return _panel(image, grid, classes, centre, white)

    columns = [
        (("moving, before", panel(*before)), ("difference, before", panel(abs(before[0] - fixed.scaled), white=0.5))),
        (("moving, after", panel(*after)), ("difference, after", panel(abs(after[0] - fixed.scaled), white=0.5))),
        (("fixed", panel(fixed.scaled, fixed_classes)), ("deformation", panel(_chequerboard(stages["final"], centre)))),
    ]
    if len(grid.shape) == 2:
        return captioned_sheet([column[row] for row in (0, 1) for column in columns], columns=3)
    return captioned_sheet([one for column in columns for one in column], columns=2)


def variants_picture(scan: Scan, transforms: Sequence[Transform]) -> Image.Image:
    (classes,) = _as_classes(scan)
    shown = {"original": (scan.scaled, classes)}
    shown |= {f"variant {index}": _warped(scan, classes, transform) for index, transform in enumerate(transforms)}
    panels = [(name, _panel(image, scan.grid, ids)) for name, (image, ids) in shown.items()]
    return captioned_sheet(panels, columns=4 if len(scan.grid.shape) == 2 else 2)


def _panel(
    image: NDArray[Any],
    grid: Grid,
    classes: NDArray[Any] | None,
    centre: Sequence[float] | None = None,
    white: float = 1,
) -> Image.Image:
    panel = three_planes(image, grid, classes, centre, window=(0, white))
    return ImageOps.flip(panel) if isinstance(grid, PictureGrid) else panel  # a picture's y runs down


def _as_classes(*scans: Scan) -> list[NDArray[Any]]:
    """Label ids renumbered 0, 1, 2 ... alike in every scan, since ids may run into the millions."""
    maps = [np.zeros(scan.grid.shape, np.int32) if scan.labels is None else scan.labels for scan in scans]
    ids = np.unique(np.concatenate([[0], *map(np.unique, maps)]))
    return [np.searchsorted(ids, labels) for labels in maps]


def _warped(scan: Scan, classes: NDArray[Any], transform: Transform) -> tuple[NDArray[Any], NDArray[Any]]:
    return transform.warp_image(scan.scaled[None])[0], transform.warp_labels(classes)


def _chequerboard(transform: Transform, centre: Sequence[float]) -> NDArray[Any]:
    """`centre` is in the middle of a square, since a plane along the squares' faces would show only speckle."""
    grid = transform.fixed
    square = max(grid.shape * grid.spacing) / CHECKERS_PER_SIDE  # mm
    axes = zip(np.indices(grid.shape, sparse=True), transform.field.numpy(), grid.spacing, centre, strict=True)
    parity = sum(np.round((index + moved - middle) * spacing / square) for index, moved, spacing, middle in axes)
    return 0.25 + 0.5 * (np.asarray(parity) % 2)
