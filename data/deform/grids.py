"""Moving images and fields between a file's own grid and the grids that the network and the refinement work on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Ge, Gt, Len
from nibabel.orientations import io_orientation
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from data.formats.scans import Grid
from models.warping import resample, transform_coordinates

MIN_SIDE = 4


@dataclass(frozen=True, eq=False)
class DisputedGrid(Grid):
    """Of a NIfTI file that ITK puts elsewhere than its sform does, mostly because it follows the qform."""

    itk_affine: NDArray[np.float64] = field(kw_only=True)


@dataclass
class WorkingGrid:
    """The grid that the network sees: centred on an image, with that image's axes put in RAS order."""

    shape: Annotated[list[Annotated[int, Ge(MIN_SIDE)]], Len(2, 3)] = field(default_factory=lambda: [128, 128, 128])
    # In mm, and raised when an image would not fit. Unset, each image is stretched to fill the grid.
    spacing: Annotated[float, Gt(0)] | None = None

    def around(self, image: Grid) -> Grid:
        image = upright(image)
        filling = image.spacing * image.shape / self.shape
        spacing = filling if self.spacing is None else max(self.spacing, filling.max())
        return rescaled(image, self.shape, spacing / image.spacing)


def upright(grid: Grid) -> Grid:
    """The same voxels, with axes flipped and ordered towards RAS, so that how a file stores them does not matter."""
    directions = io_orientation(grid.affine)[: len(grid.shape)]
    order = np.argsort(directions[:, 0])
    affine = grid.affine.copy()
    for position, axis in enumerate(order):
        affine[:, position] = directions[axis, 1] * grid.affine[:, axis]
        if directions[axis, 1] < 0:
            affine[:, 3] += (grid.shape[axis] - 1) * grid.affine[:, axis]
    return Grid(tuple(grid.shape[axis] for axis in order), affine)


def rescaled(grid: Grid, shape: Sequence[int], steps: NDArray[np.float64]) -> Grid:
    """A grid with the same centre and directions, whose voxels are `steps` of the old ones long."""
    dims = len(shape)
    change = np.eye(4)
    change[:dims, :dims] = np.diag(steps)
    change[:dims, 3] = (np.array(grid.shape) - 1 - steps * (np.array(shape) - 1)) / 2
    return Grid(tuple(shape), grid.affine @ change)


def as_itk_has_it(grid: Grid) -> Grid:
    return Grid(grid.shape, grid.itk_affine) if isinstance(grid, DisputedGrid) else grid


def largest_gap(first: Grid, second: Grid) -> float:
    """In mm, between the places that two grids give to one index. In 2D, ITK knows only of x and y."""
    corners = list(itertools.product(*((0, side - 1) for side in first.shape)))
    gaps = (to_world(first, corners) - to_world(second, corners))[:, : len(first.shape)]
    return float(np.linalg.norm(gaps, axis=1).max())


def to_world(grid: Grid, indices: Any) -> NDArray[np.float64]:
    """(..., D) voxel indices -> (..., 3) RAS millimetres."""
    return np.asarray(indices) @ grid.affine[:3, : len(grid.shape)].T + grid.affine[:3, 3]


def smoothed_for(values: NDArray[np.float32], source: Grid, target: Grid) -> Tensor:
    """(1, *source.shape), blurred as much as sampling it on `target` needs to avoid aliasing."""
    steps = np.linalg.norm(target.indices_in(source)[:-1, :-1], axis=1)
    return torch.from_numpy(ndimage.gaussian_filter(values, np.maximum(steps - 1, 0) / 2, mode="nearest"))[None]


def carry_image(values: NDArray[np.float32], source: Grid, target: Grid) -> Tensor:
    """(1, *target.shape), zero outside the source."""
    return resample(smoothed_for(values, source, target), target.indices_in(source), target.shape)


def carry_field(voxels: Tensor, source: Grid, target: Grid) -> Tensor:
    """A (D, *source.shape) field in the source's voxels, as the same motion in the target's."""
    return convert_vectors(resample(voxels, target.indices_in(source), target.shape, "border"), source, target)


def convert_vectors(voxels: Tensor, source: Grid, target: Grid) -> Tensor:
    linear = source.indices_in(target)
    linear[:-1, -1] = 0
    return transform_coordinates(linear, voxels)
