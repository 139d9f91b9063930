"""Point clouds from LAS/LAZ, PLY or a COLMAP model, in float64 and in the file's order."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import plyfile
from numpy.typing import NDArray

from data import las
from data.fusion import colmap
from data.fusion.cameras import Floats
from data.input_errors import InputError

CLOUD_SUFFIXES = (*las.LAS_SUFFIXES, ".ply")
BYTES_PER_POINT = 150  # what preparing a scene keeps in memory, with 8 views


@dataclass
class Cloud:
    xyz: Floats  # (N, 3)
    fields: dict[str, NDArray[Any]] = field(default_factory=dict)  # each (N,); of a LAS file, only the one asked for
    step: float = 0.001  # of the coordinates in batch files
    metres_per_unit: float = 1.0


def is_las(path: Path) -> bool:
    return path.suffix.lower() in las.LAS_SUFFIXES


def is_cloud(path: Path) -> bool:
    return path.suffix.lower() in CLOUD_SUFFIXES or path.stem == "points3D"


def read_cloud(path: Path, wanted_field: str | None = None) -> Cloud:
    if is_las(path):
        cloud = _read_las(path, wanted_field)
    elif path.suffix.lower() == ".ply":
        cloud = _read_ply(path)
    elif path.stem == "points3D":
        points = colmap.read_points(path)
        cloud = Cloud(points.xyz, dict(zip(("red", "green", "blue"), points.rgb.T, strict=True)))
    else:
        raise InputError(f"{path} is not a cloud that can be read. Convert it to LAS, LAZ or PLY.")
    if not len(cloud.xyz):
        raise InputError(f"{path} holds no points. Export the cloud again.")
    if not np.isfinite(cloud.xyz).all():
        raise InputError(f"{path} has points whose coordinates are NaN or infinite. Remove them.")
    return cloud


def _require_memory(path: Path, num_points: int) -> None:
    if not hasattr(os, "sysconf"):
        return
    limit = min(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // BYTES_PER_POINT, 2**32 - 1)
    if num_points > limit:
        raise InputError(
            f"{path} has {num_points:,} points; this machine's memory holds about {limit:,}. "
            "Thin the cloud, or cut it into several scenes."
        )


def _read_las(path: Path, wanted_field: str | None) -> Cloud:
    header = las.read_header(path)
    _require_memory(path, header.point_count)
    units = las.metres_per_unit(path, header)
    xyz, values, start = np.empty((header.point_count, 3)), [], 0
    for chunk in las.read_chunks(path):
        xyz[start : start + len(chunk)] = las.coordinates(chunk)
        start += len(chunk)
        if wanted_field in chunk.point_format.dimension_names:
            values.append(np.array(chunk[wanted_field]))
    fields = {wanted_field: np.concatenate(values)} if wanted_field and values else {}
    return Cloud(xyz[:start], fields, min(0.001, float(header.scales.min())), units[0] if units else 1.0)


def _read_ply(path: Path) -> Cloud:
    try:
        vertices = plyfile.PlyData.read(str(path))["vertex"].data
        _require_memory(path, len(vertices))
        xyz = np.stack([vertices[axis] for axis in "xyz"], axis=1, dtype=np.float64)
    except InputError:
        raise
    except (plyfile.PlyParseError, KeyError, ValueError, OSError, MemoryError) as error:
        raise InputError(f"{path} is not a PLY cloud with x, y and z ({error}). Export it again.") from error
    names = [name for name in vertices.dtype.names if name not in ("x", "y", "z") and vertices.dtype[name].kind != "O"]
    return Cloud(xyz, {name: vertices[name] for name in names})
