"""A PLY, PCD or E57 cloud as a LAS file, which is what surveys are read from and written as."""

import re
from pathlib import Path
from typing import Any

import laspy
import numpy as np
from numpy.typing import NDArray

from data.formats import las
from data.formats.clouds import read_points
from engines.errors import warn

_FORMAT = laspy.PointFormat(7)
_COLOURS = ("red", "green", "blue")
_LONGEST_NAME = 32  # bytes
# By their names in lower case, without underscores and CloudCompare's "scalar_".
_STANDARD = {
    name.replace("_", ""): name
    for name in ("intensity", "classification", "return_number", "number_of_returns", "gps_time", *_COLOURS)
}


def convert_to_las(source: Path, target: Path, max_points: int) -> set[str]:
    """Returns the names of the fields that have values.

    LAS cannot hold a point with no position. If there are any, `source_index` gives the others' rows in `source`.
    """
    xyz, columns = read_points(source, max_points)
    rows = np.flatnonzero(np.isfinite(xyz).all(axis=1))
    if len(rows) < len(xyz):
        warn(f"{source}: {len(xyz) - len(rows):,} point(s) have no position and are left out; see `source_index`.")
        columns["source_index"] = np.arange(len(xyz), dtype=np.uint32)
        xyz, columns = xyz[rows], {name: values[rows] for name, values in columns.items()}
    fields: dict[str, NDArray[Any]] = {}
    for name, values in columns.items():
        fields |= _as_las_fields(name, values.astype(values.dtype.newbyteorder("=")), set(fields))
    is_small = not len(xyz) or np.ptp(xyz, axis=0).max() < 200_000
    las.write_points(target, xyz, fields, scale=0.0001 if is_small else 0.001)
    return set(fields)


def _as_las_fields(name: str, values: NDArray[Any], taken: set[str]) -> dict[str, NDArray[Any]]:
    """Values that a standard field cannot hold exactly are kept in an extra one."""
    standard = _STANDARD.get(re.sub("^scalar|_", "", name.lower()))
    is_reserved = standard is not None or name in _FORMAT.dimension_names
    extra = (f"source_{name}" if is_reserved else name).encode()[:_LONGEST_NAME].decode(errors="ignore")
    if standard is None or standard in taken:
        return {extra: values}
    if standard == "gps_time":
        return {standard: values}
    known = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    low, high = known.min(initial=0), known.max(initial=0)
    if low >= 0 and high <= _FORMAT.dimension_by_name(standard).max and (values == np.rint(known)).all():
        widening = 257 if standard in _COLOURS and high <= 255 else 1  # LAS colours have 16 bits
        return {standard: (known * widening).astype(np.uint16)}
    if standard in ("intensity", *_COLOURS):
        return {standard: np.rint((known - low) / ((high - low) or 1) * 65_535).astype(np.uint16), extra: values}
    return {extra: values}
