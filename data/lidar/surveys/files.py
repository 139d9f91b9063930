"""A survey file of any format, as LAS points in metres."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import laspy
import numpy as np
from numpy.typing import NDArray

from data.formats import crs, las
from data.formats.clouds import POINT_SUFFIXES
from data.lidar.surveys.conversion import convert_to_las
from data.lidar.surveys.settings import SurveySettings
from engines.errors import InputError, warn

_ALWAYS_METRES = (".e57", ".pcd")  # by the standard, and by custom
# Both are 0 throughout a file that records no returns.
_DERIVED_FIELDS = {
    "has_earlier_return": lambda points: np.asarray(points.return_number) > 1,
    "has_later_return": lambda points: np.asarray(points.return_number).clip(min=1) < points.number_of_returns,
}


class SurveyFile:
    """`path` is the user's file, and `las_path` that file or its conversion, which has values in `given` alone."""

    def __init__(self, path: Path, las_path: Path, settings: SurveySettings, given: set[str] | None = None) -> None:
        self.path, self.las_path, self.settings = path, las_path, settings
        self.header = las.read_header(las_path)
        if (count := self.header.point_count) > settings.max_points:
            raise InputError(
                f"{path} has {count:,} points, more than task.las.max_points. Split it, or raise the limit if you have "
                f"{100 * count / 1e9:.0f} GB of memory."
            )
        self._fields = set(self.header.point_format.dimension_names) if given is None else given
        across, up = self._metres_per_unit()
        self.units = np.array([across, across, up])  # metres
        self.origin = np.nan_to_num(self.header.mins)
        if settings.above_terrain and self.header.point_count:
            # One point far below would cost all the others their float32 precision.
            self.origin[2] = np.median(next(las.read_chunks(las_path, 1000)).z)

    def _metres_per_unit(self) -> tuple[float, float]:
        if unit := self.settings.metres_per_unit:
            return unit, unit
        system = crs.read_crs(self.header)
        if system is not None and system.is_geocentric:
            raise InputError(
                f"{self.path} is earth-centred, so z is not up. Reproject it, for example to its UTM zone."
            )
        units = crs.metres_per_unit(self.path, self.header)
        if units is None and self.header.point_count and self.path.suffix.lower() not in _ALWAYS_METRES:
            warn(f"{self.path.name} states no units, and was read as metres. For feet: task.las.metres_per_unit=0.3048")
        return units or (1.0, 1.0)

    def has(self, name: str) -> bool:
        return name in self._fields

    def require_labels(self) -> None:
        if not self.has(name := self.settings.label_field):
            raise InputError(
                f"{self.path} has no field '{name}'. Set task.las.label_field to one of its fields: "
                f"{', '.join(sorted(self._fields))}."
            )

    def require(self, *attributes: str) -> None:
        """A standard field that a converted file lacks reads 0, as in a LAS file whose writer had no values for it."""
        for name in (name for name in attributes if name not in _DERIVED_FIELDS):
            las.require_field(self.path, self.header, name)
            if not self.has(name):
                warn(f"{self.path.name} has no '{name}', which the model uses (task.features). It was read as 0.")

    def chunks(self) -> Iterator[tuple[slice, laspy.ScaleAwarePointRecord]]:
        """The points in order, with their rows in the file."""
        span = slice(0, 0)
        for chunk in las.read_chunks(self.las_path):
            span = slice(span.stop, span.stop + len(chunk))
            yield span, chunk

    def metres(self, chunk: laspy.ScaleAwarePointRecord) -> NDArray[np.float64]:
        """(n, 3), from `origin`. Rounded, so that a point on a tile's edge falls the same way in any unit."""
        return ((las.coordinates(chunk) - self.origin) * self.units).round(6)

    def attribute(self, chunk: laspy.ScaleAwarePointRecord, name: str) -> NDArray[Any]:
        return _DERIVED_FIELDS[name](chunk) if name in _DERIVED_FIELDS else np.asarray(chunk[name])

    def left_out(self, chunk: laspy.ScaleAwarePointRecord) -> NDArray[np.bool_]:
        withheld = np.asarray(chunk.withheld, bool) & self.settings.leave_out_withheld
        return withheld | np.isin(np.asarray(chunk.classification), self.settings.leave_out)


@contextmanager
def open_survey(path: Path, settings: SurveySettings) -> Iterator[SurveyFile]:
    if path.suffix.lower() not in POINT_SUFFIXES:
        yield SurveyFile(path, path, settings)
        return
    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder, "converted.las")
        yield SurveyFile(path, converted, settings, convert_to_las(path, converted, settings.max_points))
