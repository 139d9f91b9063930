"""Point clouds from LAS/LAZ, PLY, PCD, E57 or a COLMAP model, in float64 and in the file's order."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pyproj import CRS

from data.formats import las
from data.formats.clouds import POINT_SUFFIXES, check_count, read_points
from data.formats.crs import metres_per_unit, read_crs
from data.fusion import colmap
from data.fusion.batch_files import UNLABELLED
from data.fusion.cameras import Floats
from data.fusion.options import PrepareOptions
from engines.errors import InputError, warn

CLOUD_SUFFIXES = (*las.LAS_SUFFIXES, *POINT_SUFFIXES)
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
    elif path.suffix.lower() in POINT_SUFFIXES:
        cloud = _with_returns(path, *read_points(path, _most_points()))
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


def _with_returns(path: Path, xyz: Floats, fields: dict[str, NDArray[Any]]) -> Cloud:
    """A scanner's grid holds NaN where nothing came back, and LAS has no place for that."""
    found = ~np.isnan(xyz).any(axis=1)
    if found.all():
        return Cloud(xyz, fields)
    warn(f"{path.name}: {(~found).sum():,} of {len(xyz):,} points have NaN coordinates, and are left out.")
    return Cloud(xyz[found], {name: values[found] for name, values in fields.items()})


def _most_points() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**40
    return min(memory // BYTES_PER_POINT, 2**32 - 1)


def _read_las(path: Path, wanted_field: str | None) -> Cloud:
    header = las.read_header(path)
    check_count(path, header.point_count, _most_points())
    units = metres_per_unit(path, header)
    if units and not np.isclose(*units, rtol=0.01):
        warn(f"{path.name} has heights in another unit than x and y, which no camera pose fits. Convert its heights.")
    xyz, values, start = np.empty((header.point_count, 3)), [], 0
    for chunk in las.read_chunks(path):
        xyz[start : start + len(chunk)] = las.coordinates(chunk)
        start += len(chunk)
        if wanted_field in chunk.point_format.dimension_names:
            values.append(np.array(chunk[wanted_field]))
    fields = {wanted_field: np.concatenate(values)} if wanted_field and values else {}
    return Cloud(xyz[:start], fields, min(0.001, float(header.scales.min())), units[0] if units else 1.0)


def locate_cloud(path: Path) -> tuple[CRS | None, Floats]:
    """The coordinate system that a cloud states, and its middle. Of a LAS file, only the header is read."""
    if not is_las(path):
        return None, np.median(read_cloud(path).xyz, axis=0)
    header = las.read_header(path)
    return read_crs(header), (header.mins + header.maxs) / 2


def point_classes(cloud: Cloud, path: Path, options: PrepareOptions) -> NDArray[np.int32] | None:
    """None for a cloud without the label field."""
    if options.label_field not in cloud.fields:
        return None
    raw = np.nan_to_num(cloud.fields[options.label_field], nan=UNLABELLED)
    if raw.ndim != 1 or (raw != np.rint(raw)).any():
        raise InputError(
            f"The field '{options.label_field}' of {path} does not hold whole numbers. "
            "Set task.prepare.label_field to the field with the classes."
        )
    if not options.label_ids:
        return raw.astype(np.int32)
    classes = np.full(len(raw), UNLABELLED, np.int32)
    for index, ids in enumerate(options.label_ids):
        classes[np.isin(raw, ids)] = index
    return classes
