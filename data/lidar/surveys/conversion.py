"""A PLY, PCD or E57 cloud as a LAS file, which is what surveys are read from and written as."""

from pathlib import Path

import numpy as np

from data.formats import las
from data.formats.clouds import Points
from data.formats.las_fields import as_las_fields
from engines.errors import warn


def convert_to_las(source: Path, points: Points, target: Path) -> set[str]:
    """Returns the names of the fields that have values.

    LAS cannot hold a point with no position. If there are any, `source_index` gives the others' rows in `source`.
    """
    xyz, columns = points
    rows = np.flatnonzero(np.isfinite(xyz).all(axis=1))
    if len(rows) < len(xyz):
        warn(f"{source}: {len(xyz) - len(rows):,} point(s) have no position and are left out; see `source_index`.")
        columns["source_index"] = np.arange(len(xyz), dtype=np.uint32)
        xyz, columns = xyz[rows], {name: values[rows] for name, values in columns.items()}
    fields = as_las_fields(columns)
    is_small = not len(xyz) or np.ptp(xyz, axis=0).max() < 200_000
    las.write_points(target, xyz, fields, scale=0.0001 if is_small else 0.001)
    return set(fields)
