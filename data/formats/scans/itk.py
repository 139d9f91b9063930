"""NRRD and MetaImage, through SimpleITK. It takes half a second to import, so NIfTI users never do."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.formats.scans.damage import cause_of, reading
from data.formats.scans.grid import LPS_TO_RAS, Grid, checked_grid
from engines.errors import InputError

# Ending -> ITK's reader, and the ending of outputs: they are always one file.
FORMATS = {
    ".nrrd": ("NrrdImageIO", ".nrrd"),
    ".nhdr": ("NrrdImageIO", ".nrrd"),
    ".mha": ("MetaImageIO", ".mha"),
    ".mhd": ("MetaImageIO", ".mha"),
}
_DATA_FILE = re.compile(rb"^[ \t]*(?:ElementDataFile[ \t]*[=:]|data ?file:)[ \t]*(.*?)\s*$", re.MULTILINE | re.I)
_HEADER_BYTES = 2**22


class ItkFile:
    def __init__(self, path: Path, ndim: int | None) -> None:
        self.path = path
        io, suffix = FORMATS[path.suffix.lower()]
        data = data_file(path)
        if data and not (data.is_file() and data.absolute().parent == path.absolute().parent):
            raise InputError(
                f"{path} keeps its voxels in {data}, which is not one file beside it. Put it there, or save the scan "
                f"as a single {suffix} file."
            )
        self._reader = open_header(path, io)
        self.grid = replace(header_grid(self._reader, path, ndim), suffix=suffix)

    @property
    def fields(self) -> dict[str, str]:
        """The header's own keys."""
        return {key: self._reader.GetMetaData(key) for key in self._reader.GetMetaDataKeys()}

    def values(self) -> NDArray[Any]:
        """(frames, *grid.shape). Frames are a fourth axis, or the components of each voxel."""
        values = read_voxels(self._reader, self.path)
        if values.dtype.kind not in "biuf":
            raise InputError(f"{self.path} holds complex voxels. Save its magnitude.")
        if self._reader.GetNumberOfComponents() > 1:
            values = np.moveaxis(values, -1, 0)
        return np.moveaxis(values.reshape(-1, *self.grid.shape[::-1]).T, -1, 0)


def data_file(path: Path) -> Path | None:
    """Where a detached header keeps its voxels."""
    with reading(path), path.open("rb") as file:
        found = _DATA_FILE.search(file.read(_HEADER_BYTES))
    return path.parent / found[1].decode(errors="replace") if found and found[1].upper() != b"LOCAL" else None


def open_header(path: Path, io: str) -> Any:
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    with reading(path):
        reader.SetImageIO(io)
        reader.SetFileName(_name_for_itk(path))
        reader.ReadImageInformation()
    return reader


def read_voxels(reader: Any, path: Path) -> NDArray[Any]:
    """In ITK's order: slowest axis first, components last."""
    import SimpleITK

    with reading(path):
        return SimpleITK.GetArrayFromImage(reader.Execute())


def header_grid(reader: Any, path: Path, ndim: int | None) -> Grid:
    dims, kept = reader.GetDimension(), min(reader.GetDimension(), 3)
    affine = np.eye(4)
    affine[:kept, :kept] = (np.reshape(reader.GetDirection(), (dims, dims)) * reader.GetSpacing())[:kept, :kept]
    affine[:kept, 3] = reader.GetOrigin()[:kept]
    shape = (*reader.GetSize(), *[1] * (3 - kept), reader.GetNumberOfComponents())
    return checked_grid(path, shape, LPS_TO_RAS @ affine, ndim)


def write_itk(path: Path, array: NDArray[Any], grid: Grid, fields: Mapping[str, str] | None = None) -> None:
    """Compressed. Channels become the components of each voxel."""
    import SimpleITK

    has_channels = array.ndim > len(grid.shape)
    affine = LPS_TO_RAS @ grid.affine
    # A 2D file can only lie in the plane z = 0.
    dims = 2 if len(grid.shape) == 2 and not affine[2, [0, 1, 3]].any() else 3
    voxels = array[..., None].T if dims > len(grid.shape) else array.T
    image = SimpleITK.GetImageFromArray(np.ascontiguousarray(voxels), isVector=has_channels)
    spacing = np.linalg.norm(affine[:dims, :dims], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:dims, :dims] / spacing).ravel().tolist())
    image.SetOrigin(affine[:dims, 3].tolist())
    for key, value in (fields or {}).items():
        image.SetMetaData(key, value)
    try:
        SimpleITK.WriteImage(image, _name_for_itk(path), useCompression=True, compressionLevel=1)
    except RuntimeError as error:
        raise OSError(f"{path} cannot be written ({cause_of(error)})") from error


def _name_for_itk(path: Path) -> str:
    name = str(path)
    if re.search("[\ud800-\udfff]", name):  # SimpleITK aborts the process on these
        raise InputError(f"The path {name!r} is not valid UTF-8, which ITK needs. Rename the file or its folder.")
    return name
