"""Reading and writing NIfTI and MGZ volumes, in 2D or 3D, with their place in the world in RAS millimetres."""

import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from data.input_errors import InputError

VOLUME_SUFFIXES = (".nii.gz", ".nii", ".mgz", ".mgh")
MAX_VALUES = 2**30  # voxels times frames: 4 GiB as float32

_MILLIMETRES_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns
_UNREADABLE = (OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError, KeyError, TypeError)
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


@dataclass(frozen=True, eq=False)
class Grid:
    """Where an array lies. A 2D grid is the plane k = 0 of its affine."""

    shape: tuple[int, ...]
    affine: NDArray[np.float64]  # (4, 4): array index (i, j, k) -> RAS millimetres
    header: Any = field(default=None, repr=False)  # of the NIfTI file it came from, so that outputs can repeat it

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
        return np.ascontiguousarray(np.moveaxis(np.flip(array, self._flipped), [-3, -2, -1], self._destinations))

    def undo(self, array: NDArray[Any]) -> NDArray[Any]:
        """A view of `array` on the original grid."""
        return np.flip(np.moveaxis(array, self._destinations, [-3, -2, -1]), self._flipped)


def volume_stem(path: Path) -> str:
    """`a.b.nii.gz` gives `a.b`."""
    suffix = next((suffix for suffix in VOLUME_SUFFIXES if path.name.lower().endswith(suffix)), path.suffix)
    return path.name[: len(path.name) - len(suffix)]


def read_grid(path: Path, ndim: int | None = 3) -> Grid:
    """From the header alone. With `ndim` None, a file with one slice along its third axis is 2D."""
    return _grid_of(_open(path), path, ndim)


def read_image(path: Path, ndim: int | None = 3) -> Volume:
    """Scaled intensities, with frames as channels. NaN and infinite voxels become 0."""
    image = _open(path)
    grid = _grid_of(image, path, ndim)
    values = _values(image, path, grid).astype(np.float32, order="C")
    return Volume(np.nan_to_num(values, copy=False, nan=0, posinf=0, neginf=0), grid)


def read_labels(path: Path, ndim: int | None = 3) -> Volume:
    """Label ids as int32, whatever type stores them. NaN becomes 0."""
    image = _open(path)
    grid = _grid_of(image, path, ndim)
    values = _values(image, path, grid)
    if len(values) != 1:
        raise InputError(f"{path} has {len(values)} frames. Labels must be one volume with an integer id per voxel.")
    ids = values[0]
    if ids.dtype.kind == "f":
        stored = np.nan_to_num(ids, nan=0)
        ids = np.rint(stored)
        # Ids saved through scl_slope come back a little off; interpolated ones are off by up to a half.
        if np.abs(stored - ids).max() > 0.05:
            example = stored.flat[np.abs(stored - ids).argmax()]
            raise InputError(
                f"{path} holds values such as {example:.3g}, which are not label ids. If it was resampled, do that "
                "again with nearest-neighbour interpolation; if it is a probability map, threshold it."
            )
    if ids.min() < 0 or ids.max() >= 2**31:
        raise InputError(f"{path} holds ids from {ids.min():g} to {ids.max():g}. Renumber them from 0 (background).")
    return Volume(ids.astype(np.int32, order="C"), grid)


def write_volume(path: Path, array: NDArray[Any], grid: Grid, intent: str | None = None) -> None:
    """Write (*grid.shape) or (channels, *grid.shape) values as NIfTI, with the source's forms, codes and units.

    Integers take the smallest usual type that holds them. With `intent` ("vector"), channels go on the fifth axis.
    """
    if array.dtype.kind in "biu":
        low, high = int(array.min()), int(array.max())
        kinds: tuple[Any, ...] = (np.uint8, np.int16, np.int32)
        array = array.astype(next(k for k in kinds if np.iinfo(k).min <= low and high <= np.iinfo(k).max), copy=False)
    if array.ndim > len(grid.shape):
        padding = (1,) * ((4 if intent else 3) - len(grid.shape))
        array = np.moveaxis(array, 0, -1).reshape(*grid.shape, *padding, len(array))
    elif grid.header is not None and len(grid.shape) == 2 and len(grid.header.get_data_shape()) > 2:
        array = array[..., None]
    kind = nibabel.Nifti2Image if isinstance(grid.header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    # A fresh header: the source's scaling, display range, intent and extensions describe other values.
    image = kind(array, None)
    if grid.header is None:
        image.set_qform(grid.affine, code=1)
        image.set_sform(grid.affine, code=1)
        image.header.set_xyzt_units("mm")
    else:
        for name in _GEOMETRY_FIELDS:
            image.header[name] = grid.header[name]
        image.header["pixdim"][:4] = grid.header["pixdim"][:4]
    if intent:
        image.header.set_intent(intent)
    image.to_filename(path)


def _open(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if not path.name.lower().endswith(VOLUME_SUFFIXES):
        raise InputError(f"{path} is not a {', '.join(VOLUME_SUFFIXES)} file. Convert it (dcm2niix does DICOM).")
    try:
        image = nibabel.load(path, mmap=False)
    except _UNREADABLE as error:
        raise InputError(f"{path} cannot be read as a volume ({error}). Copy or export it again.") from error
    if not hasattr(image, "affine"):
        raise InputError(f"{path} holds surface data (CIFTI), not a volume. Export the volume on its own.")
    return image


def _grid_of(image: Any, path: Path, ndim: int | None) -> Grid:
    full_shape = tuple(int(side) for side in image.shape)
    if not 0 < math.prod(full_shape) <= MAX_VALUES:
        raise InputError(f"{path} has the shape {full_shape}; a volume holds 1 to {MAX_VALUES:,} values. Crop it.")
    shape = (*full_shape, 1, 1)[:3]
    if ndim == 2 and shape[2] > 1:
        raise InputError(f"{path} has {shape[2]} slices, but a 2D image is needed. Extract one slice.")
    if ndim == 2 or (ndim is None and shape[2] == 1):
        shape = shape[:2]
    affine = np.array(image.affine, dtype=np.float64)
    header = image.header if isinstance(image.header, nibabel.Nifti1Header) else None
    if header is not None:
        affine[:3] *= _MILLIMETRES_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError(f"{path} has a singular or non-finite affine. Repair its sform, qform and voxel sizes.")
    return Grid(shape, affine, header)


def _values(image: Any, path: Path, grid: Grid) -> NDArray[Any]:
    """(frames, *grid.shape), scaled."""
    if image.get_data_dtype().kind not in "biuf":
        raise InputError(f"{path} holds complex or RGB voxels. Save its magnitude, or one frame per colour.")
    try:
        values = np.asanyarray(image.dataobj)
    except _UNREADABLE as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is cut short or damaged ({cause}). Copy or export it again.") from error
    return np.moveaxis(values.reshape((*grid.shape, -1), order="F"), -1, 0)
