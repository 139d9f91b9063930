"""Arrays with their place in the world, in RAS millimetres."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from engines.errors import InputError

MAX_VALUES = 2**30  # voxels times frames: 4 GiB as float32
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # and back; DICOM and ITK count in LPS


@dataclass(frozen=True, eq=False)
class Grid:
    """Where an array lies. A 2D grid is the plane k = 0 of its affine."""

    shape: tuple[int, ...]
    affine: NDArray[np.float64]  # (4, 4): array index (i, j, k) -> RAS millimetres
    header: Any = field(default=None, repr=False)  # of the NIfTI file it came from, so that outputs can repeat it
    suffix: str = ".nii.gz"  # of outputs on this grid: the source's format, or NIfTI where that is not written
    notes: tuple[str, ...] = ()  # what reading had to change; `read_image` warns of it
    series: Path | None = None  # the DICOM series that it is the grid of, which a SEG refers to

    @property
    def spacing(self) -> NDArray[np.float64]:
        """Millimetres per voxel along each array axis."""
        return np.linalg.norm(self.affine[:3, : len(self.shape)], axis=0)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    def indices_in(self, source: "Grid") -> NDArray[np.float64]:
        """The (D+1, D+1) matrix from an index of this grid to the index of the same point in `source`."""
        axes = [*range(len(self.shape)), 3]
        return np.linalg.solve(source.affine, self.affine)[np.ix_(axes, axes)].astype(np.float64)

    def matches(self, other: "Grid") -> bool:
        """Whether the voxels coincide, to a hundredth of a voxel."""
        if self.shape != other.shape:
            return False
        drift = np.abs(self.indices_in(other) - np.eye(len(self.shape) + 1)) @ [*self.shape, 1]
        return bool(drift.max() < 0.01)


@dataclass(frozen=True, eq=False)
class Volume:
    array: NDArray[Any]  # an image is (channels, *grid.shape) float32; labels are (*grid.shape) integers
    grid: Grid
    names: Mapping[int, str] = field(default_factory=dict)  # by label id, where the file names its segments
    source: str = "The scan"  # what messages call it


class Reorientation:
    """The exact flips and permutation that bring a 3D grid nearest to `codes`, the directions its axes point in.

    Obliquity stays in the affine of `self.grid`. Arrays may have leading axes.
    """

    def __init__(self, grid: Grid, codes: str = "RAS") -> None:
        orientations = nibabel.orientations
        change = orientations.ornt_transform(
            orientations.io_orientation(grid.affine), orientations.axcodes2ornt(tuple(codes))
        )
        self._flipped = tuple(axis - 3 for axis in range(3) if change[axis, 1] < 0)
        self._destinations = [int(axis) - 3 for axis in change[:, 0]]
        shape = tuple(grid.shape[axis] for axis in np.argsort(self._destinations))
        self.grid = Grid(shape, grid.affine @ orientations.inv_ornt_aff(change, grid.shape))

    def apply(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.array(self.view(array), order="C")  # a copy: NumPy calls a flipped side of one voxel contiguous

    def view(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.moveaxis(np.flip(array, self._flipped), [-3, -2, -1], self._destinations)

    def undo(self, array: NDArray[Any]) -> NDArray[Any]:
        """A view of `array` on the original grid."""
        return np.flip(np.moveaxis(array, self._destinations, [-3, -2, -1]), self._flipped)


def checked_grid(path: Path, full_shape: Sequence[int], affine: NDArray[np.float64], ndim: int | None) -> Grid:
    """The grid of a file whose axes beyond the third are frames. With `ndim` None, one slice is 2D."""
    full_shape = tuple(int(side) for side in full_shape)
    if not 0 < math.prod(full_shape) <= MAX_VALUES:
        raise InputError(f"{path} has the shape {full_shape}; a volume holds 1 to {MAX_VALUES:,} values. Crop it.")
    shape = (*full_shape, 1, 1)[:3]
    if ndim == 2 and shape[2] > 1:
        raise InputError(f"{path} has {shape[2]} slices, but a 2D image is needed. Extract one slice.")
    if ndim == 2 or (ndim is None and shape[2] == 1):
        shape = shape[:2]
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError(f"{path} has a singular or non-finite affine. Repair its orientation and voxel sizes.")
    return Grid(shape, affine)
