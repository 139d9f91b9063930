"""Point clouds in PLY, PCD and E57 files, read whole. Each format's library is imported when it is needed."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data.formats.point_tables import Columns, read_ply
from engines.errors import InputError, warn

POINT_SUFFIXES = (".ply", ".pcd", ".e57")

_E57_NAMES = {"colorRed": "red", "colorGreen": "green", "colorBlue": "blue"}
_E57_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_E57_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_COARSE_STEP = 0.03  # between neighbouring float32 values, from about 260,000 on


class Points(NamedTuple):
    xyz: NDArray[np.float64]  # (N, 3) in the file's order; NaN where the scanner recorded no return
    fields: Columns  # each (N,); colours are red, green and blue, as stored


def read_points(path: Path, max_points: int | None = None) -> Points:
    """An E57 file's scans are joined, each moved by its pose."""
    kind = path.suffix.lower()
    try:
        columns = {".ply": _read_ply, ".pcd": _read_pcd, ".e57": _read_e57}[kind](path, max_points)
        axes = [columns.pop(axis) for axis in "xyz"]
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error
    except (LookupError, ValueError, TypeError, RuntimeError, struct.error) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{path} is truncated, damaged or not a {kind[1:].upper()} cloud with x, y and z ({cause}). "
            "Export it again."
        ) from error
    xyz = np.stack(axes, axis=1, dtype=np.float64)
    step = np.spacing(np.abs(xyz).max(initial=0, where=np.isfinite(xyz)).astype(np.float32))
    if axes[0].dtype.itemsize == 4 and axes[0].dtype.kind == "f" and step > _COARSE_STEP:
        warn(
            f"{path} holds map coordinates as 32-bit floats, in steps of {step:.2g}. Export it with doubles, or as LAS."
        )
    return Points(xyz, columns)


def check_count(path: Path, count: int, limit: int | None) -> None:
    if limit is not None and count > limit:
        raise InputError(f"{path} has {count:,} points, and the limit is {limit:,}. Thin it, or split it.")


def _read_ply(path: Path, limit: int | None) -> Columns:
    with path.open("rb") as file:
        return read_ply(file, lambda count: check_count(path, count, limit))


def _read_pcd(path: Path, limit: int | None) -> Columns:
    from pypcd4 import PointCloud

    cloud = PointCloud.from_path(path)
    rows = np.atleast_1d(cloud.pc_data)
    if len(rows) != cloud.metadata.points:
        raise ValueError(f"it holds {len(rows):,} of its {cloud.metadata.points:,} points")
    check_count(path, len(rows), limit)
    names = rows.dtype.names or ()
    columns = {name: rows[name] for name in names if not name.startswith(("_", "#"))}  # those are padding
    for packed in {"rgb", "rgba"} & set(columns):
        colours = PointCloud.decode_rgb(np.ascontiguousarray(columns.pop(packed)))
        columns |= dict(zip(("red", "green", "blue"), colours.T, strict=True))
    return columns


def _read_e57(path: Path, limit: int | None) -> Columns:
    import pye57

    try:
        with pye57.E57(str(path)) as file:
            headers = [file.get_header(index) for index in range(file.scan_count)]
            check_count(path, sum(header.point_count for header in headers), limit)
            scans = [_read_e57_scan(file, header) for header in headers if header.point_count]
    except pye57.libe57.E57Exception as error:
        raise ValueError(error) from error
    names = dict.fromkeys(["x", "y", "z", *(name for scan in scans for name in scan)])
    return {name: np.concatenate([[], *(scan.get(name, np.zeros(len(scan["x"]))) for scan in scans)]) for name in names}


def _read_e57_scan(file: Any, header: Any) -> Columns:
    """Into doubles: pye57's own buffers refuse 16-bit colour, and skip the fields that it does not know."""
    from pye57 import libe57, utils

    columns, buffers = (
        {name: np.empty(header.point_count) for name in header.point_fields},
        libe57.VectorSourceDestBuffer(),
    )
    for name, values in columns.items():
        buffers.append(libe57.SourceDestBuffer(file.image_file, name, values, len(values), True, True))
    reader = header.points.reader(buffers)
    reader.read()
    reader.close()
    if _E57_CARTESIAN[0] in columns:
        xyz, invalid = np.stack([columns.pop(name) for name in _E57_CARTESIAN], axis=1), "cartesianInvalidState"
    else:
        xyz = utils.convert_spherical_to_cartesian(np.stack([columns.pop(name) for name in _E57_SPHERICAL], axis=1))
        invalid = "sphericalInvalidState"
    if header.has_pose():
        xyz = file.to_global(xyz, header.rotation, header.translation)
    if invalid in columns:
        xyz[columns.pop(invalid) > 0] = np.nan
    return dict(zip("xyz", xyz.T, strict=True)) | {
        _E57_NAMES.get(name, name): values for name, values in columns.items()
    }
