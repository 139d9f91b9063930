"""The scans of an E57 file (ASTM E2807), through libE57Format. It runs `isolated`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pye57 import libe57, utils

_NAMES = {"colorRed": "red", "colorGreen": "green", "colorBlue": "blue"}
_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_NUMBERS = (libe57.NodeType.E57_FLOAT, libe57.NodeType.E57_INTEGER, libe57.NodeType.E57_SCALED_INTEGER)


def read_scans(path: Path) -> Iterator[Any]:
    """The number of points; then each scan's columns, moved by its pose."""
    file = libe57.ImageFile(str(path), "r")
    listed = utils.get_node(file.root(), "data3D")
    scans = [libe57.StructureNode(listed.get(index)) for index in range(listed.childCount())]
    count = sum(utils.get_node(scan, "points").childCount() for scan in scans)
    if count > 8 * (size := path.stat().st_size):
        raise ValueError(f"it claims {count:,} points in {size:,} bytes")
    yield count
    yield from (_read_scan(file, scan) for scan in scans if utils.get_node(scan, "points").childCount())


def _read_scan(file: Any, scan: Any) -> dict[str, NDArray[Any]]:
    """Into doubles: pye57's own buffers refuse 16-bit colour, and skip the fields that it does not know."""
    points = utils.get_node(scan, "points")
    prototype, count = libe57.StructureNode(points.prototype()), points.childCount()
    columns = {name: np.empty(count) for name in utils.get_fields(prototype) if prototype.get(name).type() in _NUMBERS}
    buffers = libe57.VectorSourceDestBuffer()
    for name, values in columns.items():
        buffers.append(libe57.SourceDestBuffer(file, name, values, count, True, True))
    reader = points.reader(buffers)
    if (held := reader.read()) != count:
        raise ValueError(f"a scan holds {held:,} of its {count:,} points")
    reader.close()
    if _CARTESIAN[0] in columns:
        xyz, invalid = np.stack([columns.pop(name) for name in _CARTESIAN], axis=1), "cartesianInvalidState"
    else:
        xyz = utils.convert_spherical_to_cartesian(np.stack([columns.pop(name) for name in _SPHERICAL], axis=1))
        invalid = "sphericalInvalidState"
    w, *axis = _pose_part(scan, "rotation", "wxyz")
    if any(axis):
        twice = 2 * np.cross(axis, xyz) / (w * w + np.dot(axis, axis))  # by the quaternion, whatever its length
        xyz += w * twice + np.cross(axis, twice)
    xyz += _pose_part(scan, "translation", "xyz")
    if invalid in columns:
        xyz[columns.pop(invalid) > 0] = np.nan
    named = {_NAMES.get(name, name.removeprefix("las:")): values for name, values in columns.items()}
    return named | dict(zip("xyz", xyz.T, strict=True))


def _pose_part(scan: Any, part: str, names: str) -> list[float]:
    """By name: a structure's children come in any order. Zeros where the scan states none."""
    if not (scan.isDefined("pose") and scan.isDefined(f"pose/{part}")):
        return [0.0] * len(names)
    return [float(utils.get_node(scan, f"pose/{part}/{name}").value()) for name in names]
