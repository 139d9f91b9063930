"""The fields of a PLY, PCD or E57 cloud as those of a LAS file, with no value lost."""

import re
from collections.abc import Mapping
from typing import Any

import laspy
import numpy as np
from numpy.typing import NDArray

_FORMAT = laspy.PointFormat(7)
_COLOURS = ("red", "green", "blue")
_LONGEST_NAME = 32  # bytes
# By their names in lower case, without underscores and CloudCompare's "scalar_".
_STANDARD = {
    name.replace("_", ""): name
    for name in ("intensity", "classification", "return_number", "number_of_returns", "gps_time", *_COLOURS)
}


def as_las_fields(columns: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Values that a standard field cannot hold exactly are kept in an extra one, `source_<name>`."""
    fields: dict[str, NDArray[Any]] = {}
    for name, values in columns.items():
        fields |= _column(name, values.astype(values.dtype.newbyteorder("=")), set(fields))
    return fields


def _column(name: str, values: NDArray[Any], taken: set[str]) -> dict[str, NDArray[Any]]:
    standard = _STANDARD.get(re.sub("^scalar|_", "", name.lower()))
    is_reserved = standard is not None or name in _FORMAT.dimension_names
    extra = (f"source_{name}" if is_reserved else name).encode()[:_LONGEST_NAME].decode(errors="ignore")
    if extra in taken:  # long names that begin alike
        extra = f"{extra[:6]}_{len(taken)}"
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
