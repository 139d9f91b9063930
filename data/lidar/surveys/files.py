"""A survey file of any format, as LAS points in metres."""

import tempfile
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import laspy
import numpy as np
from numpy.typing import NDArray

from data.formats import las
from data.formats.clouds import Points, read_points
from data.formats.crs import read_crs
from data.formats.metric_frames import MetricFrame, metric_frame
from data.lidar.scan_files import SCAN_SUFFIXES, BinLayout, read_scan
from data.lidar.surveys.conversion import convert_to_las
from data.lidar.surveys.settings import SurveySettings
from data.lidar.surveys.tiles import Tiles, cell_centres, cell_keys
from engines.errors import InputError, warn

_ALWAYS_METRES = (".e57", ".pcd", *SCAN_SUFFIXES)  # by the standard, and by custom
_FARTHEST = 1e9  # metres; what the keys of half-metre cells can hold
# Both are 0 throughout a file that records no returns.
_DERIVED_FIELDS = {
    "has_earlier_return": lambda points: np.asarray(points.return_number) > 1,
    "has_later_return": lambda points: np.asarray(points.return_number).clip(min=1) < points.number_of_returns,
}


def frame_of(path: Path, header: laspy.LasHeader, settings: SurveySettings) -> MetricFrame:
    if unit := settings.metres_per_unit:
        return MetricFrame.of_unit(unit, read_crs(header))
    frame = metric_frame(path, header)
    if not frame.is_stated and header.point_count and path.suffix.lower() not in _ALWAYS_METRES:
        warn(f"{path.name} states no units, and was read as metres. For feet: task.las.metres_per_unit=0.3048")
    return frame


def waveform_files(path: Path) -> tuple[Path, ...]:
    """Those beside a cloud, which a copy of it needs too."""
    return tuple(file for file in map(path.with_suffix, (".wdp", ".WDP", ".wdz")) if file.is_file())


class SurveyFile:
    """`path` is the user's file, and `las_path` that file or its conversion, which has values in `given` alone."""

    def __init__(
        self,
        path: Path,
        las_path: Path,
        settings: SurveySettings,
        given: set[str] | None = None,
        frame: MetricFrame | None = None,
    ) -> None:
        self.path, self.las_path, self.settings = path, las_path, settings
        self.header = las.read_header(las_path)
        if (count := self.header.point_count) > settings.max_points:
            raise InputError(
                f"{path} has {count:,} points, more than task.las.max_points. Split it, or raise the limit if you have "
                f"{100 * count / 1e9:.0f} GB of memory."
            )
        self._fields = set(self.header.point_format.dimension_names) if given is None else given
        self.frame = frame or frame_of(path, self.header, settings)

    def stamp(self, path: Path) -> Hashable:
        """Identifies a LAS file's points as this file's frame gives them."""
        status, system = path.stat(), self.frame.crs
        return (path, status.st_size, status.st_ctime_ns, system and system.name, *self.frame.units)

    def neighbour(self, path: Path) -> "SurveyFile":
        """In this file's frame, so that the border of a UTM zone cannot part them."""
        return SurveyFile(path, path, self.settings, frame=self.frame)

    @property
    def box(self) -> NDArray[np.float64]:
        """(2, 2): the lowest x and y that the header states, and the highest, in metres."""
        return np.nan_to_num(self.frame.bounds(self.header.mins, self.header.maxs))[:, :2]

    @property
    def copy_suffix(self) -> str:
        return self.path.suffix.lower() if self.path == self.las_path else ".laz"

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
        for name in attributes:
            if name in self.header.point_format.dimension_names and not self.has(name):
                warn(f"{self.path.name} has no '{name}', which the model uses (task.features). It was read as 0.")

    def chunks(self) -> Iterator[tuple[slice, laspy.ScaleAwarePointRecord]]:
        """The points in order, with their rows in the file."""
        span = slice(0, 0)
        for chunk in las.read_chunks(self.las_path):
            span = slice(span.stop, span.stop + len(chunk))
            yield span, chunk

    def metres(self, chunk: laspy.ScaleAwarePointRecord) -> NDArray[np.float64]:
        """(n, 3). Rounded, so that a point on a tile's edge falls the same way in any unit."""
        return self.frame.to_metres(las.coordinates(chunk)).round(6)

    def column(self, name: str) -> NDArray[Any]:
        return np.concatenate([np.array(chunk[name]) for _, chunk in self.chunks()] or [np.zeros(0)])

    def read_tiles(self, attributes: Sequence[str], labelled: bool = False) -> Tiles:
        """Attributes are as they are stored. Points that the settings leave out have no row."""
        count, settings = self.header.point_count, self.settings
        for name in set(attributes) - set(_DERIVED_FIELDS):
            las.require_field(self.path, self.header, name)
        xyz, values = np.empty((count, 3), np.float32), np.empty((count, len(attributes)), np.float32)
        labels, keys, used = np.zeros(count, np.int32), np.empty(count, np.int64), np.empty(count, bool)
        for span, chunk in self.chunks():
            metres = self.metres(chunk)
            if not np.abs(metres).max() < _FARTHEST:
                raise InputError(f"{self.path} has points that lie nowhere on earth. Check its scales and its system.")
            keys[span] = cell_keys(metres, settings.tile)
            xyz[span] = metres - cell_centres(keys[span], settings.tile)
            withheld = np.asarray(chunk.withheld, bool) & settings.leave_out_withheld
            used[span] = ~withheld & ~np.isin(np.asarray(chunk.classification), settings.leave_out)
            for column, name in enumerate(attributes):
                values[span, column] = _DERIVED_FIELDS[name](chunk) if name in _DERIVED_FIELDS else chunk[name]
            if labelled:
                labels[span] = chunk[settings.label_field]
        return Tiles.of(settings.tile, keys, np.flatnonzero(used), xyz, values, labels, np.arange(count))

    def write_copy(self, target: Path, codes: NDArray[np.uint16], more: Mapping[str, NDArray[Any]]) -> None:
        """With `codes` in the output field. What that held before is kept beside it, as `original_<field>`."""
        field, point_format = self.settings.output_field, self.header.point_format
        fields, backup = {field: codes}, f"original_{field}"[:32]
        if field in point_format.dimension_names:
            largest = 255 if field == "classification" else point_format.dimension_by_name(field).max
            if codes.max(initial=0) > largest:
                raise InputError(
                    f"{self.path}: '{field}' holds ids up to {largest}. Set task.las.output_field to a new name."
                )
            if self.has(field) and not self.has(backup) and len(codes):
                fields[backup] = self.column(field)
        las.copy_with_fields(self.las_path, target, {**fields, **more})


@contextmanager
def open_survey(path: Path, settings: SurveySettings, layout: BinLayout | None = None) -> Iterator[SurveyFile]:
    """`layout` is that of a `.bin` file."""
    if path.suffix.lower() in las.LAS_SUFFIXES:
        yield SurveyFile(path, path, settings)
        return
    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder, "converted.las")
        given = convert_to_las(path, _points(path, settings, layout or BinLayout()), converted)
        yield SurveyFile(path, converted, settings, given)


def _points(path: Path, settings: SurveySettings, layout: BinLayout) -> Points:
    if path.suffix.lower() not in SCAN_SUFFIXES:
        return read_points(path, settings.max_points)
    scan = read_scan(path, layout, find_rings=False)
    return Points(scan.xyz.astype(np.float64), dict(scan.attributes))
