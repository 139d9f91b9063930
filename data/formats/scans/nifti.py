"""NIfTI and MGZ, through nibabel."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from data.formats.scans.damage import reading
from data.formats.scans.grid import Grid, checked_grid
from engines.errors import InputError

SUFFIXES = (".nii.gz", ".nii", ".mgz", ".mgh")

_MILLIMETRES_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


class NiftiFile:
    """Placed by the sform, else by the qform."""

    def __init__(self, path: Path, ndim: int | None) -> None:
        self.path = path
        with reading(path):
            image: Any = nibabel.load(path, mmap=False)
        if not hasattr(image, "affine"):
            raise InputError(f"{path} holds surface data (CIFTI), not a volume. Export the volume on its own.")
        affine = np.array(image.affine, dtype=np.float64)
        header = image.header if isinstance(image.header, nibabel.Nifti1Header) else None
        if header is not None:
            affine[:3] *= _MILLIMETRES_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
        self.grid = replace(checked_grid(path, image.shape, affine, ndim), header=header)
        self._image = image

    def values(self) -> NDArray[Any]:
        """(frames, *grid.shape), scaled."""
        if self._image.get_data_dtype().kind not in "biuf":
            raise InputError(f"{self.path} holds complex or RGB voxels. Save its magnitude, or one frame per colour.")
        with reading(self.path):
            values = np.asanyarray(self._image.dataobj)
        return np.moveaxis(values.reshape((*self.grid.shape, -1), order="F"), -1, 0)


def write_nifti(path: Path, array: NDArray[Any], grid: Grid, intent: str | None) -> None:
    """With the source's forms, codes and units. With `intent` ("vector"), channels go on the fifth axis."""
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
