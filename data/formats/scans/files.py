"""Reading and writing a scan, whatever its format."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from data.formats.scans import itk, nifti
from data.formats.scans.dicom import DicomSeries
from data.formats.scans.dicom_files import LabelHeader, read_header
from data.formats.scans.dicom_labels import read_dicom_labels
from data.formats.scans.dicom_seg import write_seg
from data.formats.scans.dicom_series import series_at
from data.formats.scans.grid import Grid, Volume
from data.formats.scans.segments import SEGMENTS_SUFFIX, merge_segments, segment_fields, segment_names
from engines.errors import InputError, warn

VOLUME_SUFFIXES = (*nifti.SUFFIXES, SEGMENTS_SUFFIX, *itk.FORMATS)  # DICOM is known by its content
Order = Literal["C", "K"]  # "K" keeps the file's order in memory, which spares a large scan a slow transposition


def volume_suffix(path: Path) -> str:
    """The one of `VOLUME_SUFFIXES` that the name ends in, or ""."""
    return next((suffix for suffix in VOLUME_SUFFIXES if path.name.lower().endswith(suffix)), "")


def volume_stem(path: Path) -> str:
    """`a.b.nii.gz` gives `a.b`."""
    return path.name[: len(path.name) - len(volume_suffix(path) or ("" if path.is_dir() else path.suffix))]


def scan_files(path: Path) -> tuple[Path, ...]:
    """Every file that the scan is read from: all slices of a series, or a header and its voxels."""
    if not path.exists() or volume_suffix(path) in nifti.SUFFIXES or label_header(path):
        return (path,)
    if not volume_suffix(path):
        return tuple(header.path for header in series_at(path))
    data = itk.data_file(path) if path.suffix.lower() in (".nhdr", ".mhd") else None
    return (path, data) if data else (path,)


def label_header(path: Path) -> LabelHeader | None:
    """If the file is a DICOM SEG or RTSTRUCT."""
    header = None if volume_suffix(path) else read_header(path)
    return header if isinstance(header, LabelHeader) else None


def read_grid(path: Path, ndim: int | None = 3) -> Grid:
    """From the header alone. With `ndim` None, a file with one slice along its third axis is 2D."""
    return _open(path, ndim).grid


def itk_grid(path: Path, ndim: int | None = 3) -> Grid:
    """Where ITK, ANTs and 3D Slicer put the file. It differs from `read_grid` where a NIfTI file's two forms do.

    ITK itself is asked, since its choice depends on the form codes, on shear and on its version.
    """
    grid = read_grid(path, ndim)
    if grid.header is None:
        return grid
    try:
        theirs = itk.header_grid(itk.open_header(path, "NiftiImageIO"), path, ndim)
    except InputError:  # it has no opinion on a file that it cannot open
        return grid
    return replace(grid, affine=theirs.affine)


def read_image(path: Path, ndim: int | None = 3, order: Order = "C") -> Volume:
    """Scaled intensities, with frames as channels. NaN and infinite voxels become 0."""
    file = _open(path, ndim)
    stored = file.values()
    values = stored.astype(np.float32, order=order, copy=not isinstance(file, DicomSeries))
    if stored.dtype.kind == "f":
        np.nan_to_num(values, copy=False, nan=0, posinf=0, neginf=0)
    for note in file.grid.notes:
        warn(note)
    return Volume(values, file.grid, source=str(path))


def read_labels(
    path: Path, ndim: int | None = 3, order: Order = "C", scan: Grid | None = None, wanted: Collection[str] = ()
) -> Volume:
    """Label ids as int32, whatever type stores them. NaN becomes 0.

    `scan` and `wanted` are for a DICOM SEG or RTSTRUCT: the grid of the scan that it was drawn on, which an RTSTRUCT
    cannot do without, and the lower-case names of the structures to read, if not all.
    """
    if header := label_header(path):
        return read_dicom_labels(header, ndim, scan, wanted)
    file = _open(path, ndim)
    values, names = file.values(), dict[int, str]()
    if isinstance(file, itk.ItkFile) and "Segment0_Name" in (fields := file.fields):
        ids, names = merge_segments(values, fields, path)
    elif len(values) == 1:
        ids = values[0]
    else:
        raise InputError(f"{path} has {len(values)} frames. Labels must be one volume with an integer id per voxel.")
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
    return Volume(ids.astype(np.int32, order=order), file.grid, names, str(path))


def read_segment_names(path: Path) -> dict[int, str]:
    """`read_labels(path).names`, from the header alone."""
    if header := label_header(path):
        return header.names
    return segment_names(itk.ItkFile(path, None).fields, path) if path.suffix.lower() in itk.FORMATS else {}


def write_volume(path: Path, array: NDArray[Any], grid: Grid, intent: str | None = None) -> None:
    """Write (*grid.shape) or (channels, *grid.shape) values, in the format of the ending; see `Grid.suffix`.

    Integers take the smallest usual type that holds them. `intent` ("vector") matters to NIfTI only.
    """
    if Path(path).suffix.lower() in itk.FORMATS:
        itk.write_itk(path, _compact(array), grid)
    else:
        nifti.write_nifti(path, _compact(array), grid, intent)


def write_segments(path: Path, ids: NDArray[Any], grid: Grid, names: Mapping[int, str]) -> None:
    """Write label ids with their names and a colour for each: as 3D Slicer's `.seg.nrrd`, or as a DICOM SEG.

    That is for a path that ends in `.dcm`, and needs the grid of a DICOM series.
    """
    if Path(path).suffix.lower() == ".dcm":
        write_seg(path, ids, grid, names)
    else:
        itk.write_itk(path, _compact(ids), grid, segment_fields(grid.shape, names))


def _open(path: Path, ndim: int | None) -> nifti.NiftiFile | itk.ItkFile | DicomSeries:
    if not path.exists():
        raise InputError(f"{path} is not a file. Check the path.")
    suffix = volume_suffix(path) if path.is_file() else ""
    if suffix in nifti.SUFFIXES:
        return nifti.NiftiFile(path, ndim)
    return itk.ItkFile(path, ndim) if suffix else DicomSeries(path, ndim)


def _compact(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind not in "biu":
        return array
    low, high = int(array.min()), int(array.max())
    kinds: tuple[Any, ...] = (np.uint8, np.int16, np.int32)
    return array.astype(next(k for k in kinds if np.iinfo(k).min <= low and high <= np.iinfo(k).max), copy=False)
