"""Point clouds from LAS/LAZ, PLY, PCD, E57 or a COLMAP model, in float64 and in the file's order."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import laspy
import numpy as np
import psutil
from numpy.typing import NDArray
from pyproj import CRS

from data.formats import las
from data.formats.clouds import POINT_SUFFIXES, check_count, read_points
from data.formats.crs import read_crs
from data.formats.metric_frames import MetricFrame, metric_frame
from data.fusion import colmap
from data.fusion.batch_files import UNLABELLED
from data.fusion.cameras import Floats
from data.fusion.options import PrepareOptions
from engines.errors import InputError, warn

CLOUD_SUFFIXES = (*las.LAS_SUFFIXES, *POINT_SUFFIXES)
BYTES_PER_POINT = 150  # what preparing a scene keeps in memory, with 8 views


class WorkFrame(NamedTuple):
    """Where cameras meet a cloud: in its own coordinates, or in metres if those are not Cartesian or mix units."""

    metric: MetricFrame
    system: CRS | None = None  # as the file states it

    @property
    def is_converted(self) -> bool:
        return self.metric.is_reprojected or not np.allclose(self.metric.units, self.metric.units[0], rtol=0.01)

    @property
    def metres_per_unit(self) -> float:
        return 1.0 if self.is_converted else float(self.metric.units[0])

    def convert(self, xyz: Floats) -> Floats:
        return self.metric.to_metres(xyz) if self.is_converted else xyz


@dataclass
class Cloud:
    xyz: Floats  # (N, 3) in the file's coordinates
    fields: dict[str, NDArray[Any]] = field(default_factory=dict)  # each (N,); of a LAS file, only the one asked for
    step: float = 0.001  # of the coordinates in batch files
    frame: WorkFrame = field(default_factory=lambda: WorkFrame(MetricFrame.of_unit(1)))


def is_las(path: Path) -> bool:
    return path.suffix.lower() in las.LAS_SUFFIXES


def is_cloud(path: Path) -> bool:
    return path.suffix.lower() in CLOUD_SUFFIXES or path.stem == "points3D"


def read_cloud(path: Path, wanted_field: str | None = None, points_held: int = 0) -> Cloud:
    """It is refused if it does not fit into memory beside the `points_held` of a scene's other files."""
    room = min(psutil.virtual_memory().total // BYTES_PER_POINT, 2**32 - 1) - points_held
    if is_las(path):
        return _read_las(path, wanted_field, room)
    if path.suffix.lower() in POINT_SUFFIXES:
        return _with_positions(path, *read_points(path, room))
    if path.stem != "points3D":
        raise InputError(f"{path} is not a cloud that can be read. Convert it to LAS, LAZ or PLY.")
    xyz, rgb = colmap.read_points(path)
    return _with_positions(path, xyz, dict(zip(("red", "green", "blue"), rgb.T, strict=True)))


def _with_positions(path: Path, xyz: Floats, fields: dict[str, NDArray[Any]]) -> Cloud:
    """A scanner's grid holds NaN where nothing came back, and LAS has no place for that."""
    found = np.isfinite(xyz).all(axis=1)
    if not found.all():
        warn(f"{path.name}: {(~found).sum():,} of {len(xyz):,} points have no position, and are left out.")
        xyz, fields = xyz[found], {name: values[found] for name, values in fields.items()}
    header = laspy.LasHeader()  # these formats state no system, but their extent may tell
    if len(xyz):
        header.point_count, header.mins, header.maxs = len(xyz), xyz.min(axis=0), xyz.max(axis=0)
    return Cloud(xyz, fields, frame=WorkFrame(metric_frame(path, header)))


def _read_las(path: Path, wanted_field: str | None, room: int) -> Cloud:
    header = las.read_header(path)
    check_count(path, header.point_count, room)
    xyz, values, start = np.empty((header.point_count, 3)), [], 0
    for chunk in las.read_chunks(path):
        xyz[start : start + len(chunk)] = las.coordinates(chunk)
        start += len(chunk)
        if wanted_field in chunk.point_format.dimension_names:
            values.append(np.array(chunk[wanted_field]))
    fields = {wanted_field: np.concatenate(values)} if wanted_field and values else {}
    frame = WorkFrame(metric_frame(path, header), read_crs(header))
    return Cloud(xyz, fields, min(0.001, float(header.scales.min())), frame)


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
