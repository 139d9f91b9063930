"""LAS and LAZ point clouds, read and written a chunk at a time so that memory does not grow with the file."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import laspy
import numpy as np
import pyproj
from laspy.point.dims import VERSION_TO_POINT_FMT, preferred_file_version_for_point_format
from numpy.typing import NDArray

from data.formats import las_records
from data.formats.clouds import naming_damage
from data.formats.crs import looks_like_degrees
from data.formats.isolation import isolated
from data.formats.laz import decompressed
from engines.errors import InputError
from engines.files import staged

LAS_SUFFIXES = (".las", ".laz")
CHUNK_POINTS = 1_000_000

_MODERN_FORMATS = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}  # the LAS 1.4 point format that holds each older one
_SCAN_ANGLE_STEP = 0.006  # degrees, in formats 6 and above
_MOST_POINTS_IN_A_BYTE = 1000  # LAZ packs about 140 identical points into one
_MOST_EXTRA_FIELDS = 341  # whose descriptions fill a record
_STEP_IN_DEGREES = 1e-9  # 0.1 mm


def read_header(path: Path) -> laspy.LasHeader:
    """The header with its variable-length records. One that claims more than the file can hold is refused here."""
    with naming_damage(path, "LAS/LAZ", laspy.LaspyException), path.open("rb") as file:
        las_records.check_sizes(file)
        header = laspy.LasHeader.read_from(file, read_evlrs=True)
        if header.point_count and not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
            raise ValueError(f"its scales are {header.scales} and its offsets {header.offsets}")
    size = max(path.stat().st_size - header.offset_to_point_data, 0)
    held = size * _MOST_POINTS_IN_A_BYTE if header.are_points_compressed else size // header.point_format.size
    if held < header.point_count:
        raise InputError(
            f"{path} is truncated or damaged: it claims {header.point_count:,} points, and holds at most {held:,}. "
            "Copy or export it again."
        )
    return header


def read_chunks(path: Path, chunk_points: int = CHUNK_POINTS) -> Iterator[laspy.ScaleAwarePointRecord]:
    """The file's points in order. `chunk["intensity"]` gives a field, and `coordinates(chunk)` the positions."""
    header = read_header(path)
    with naming_damage(path, "LAS/LAZ", laspy.LaspyException):
        if not (header.are_points_compressed and header.point_count):
            with laspy.open(path, read_evlrs=False) as reader:
                yield from reader.chunk_iterator(chunk_points)
            return
        scheme = header.vlrs[header.vlrs.index("LasZipVlr")].record_data
        place = path.absolute(), header.offset_to_point_data
        for records in isolated(decompressed, *place, scheme, header.point_count, chunk_points):
            points = laspy.PackedPointRecord.from_buffer(records, header.point_format)
            yield laspy.ScaleAwarePointRecord(points.array, header.point_format, header.scales, header.offsets)


def coordinates(points: laspy.ScaleAwarePointRecord) -> NDArray[np.float64]:
    """(N, 3) in the file's units. Subtract an origin before casting: float32 loses decimetres in UTM."""
    return np.stack([points.X, points.Y, points.Z], axis=1) * points.scales + points.offsets


def require_field(path: Path, header: laspy.LasHeader, name: str) -> None:
    names = list(header.point_format.dimension_names)
    if name not in names:
        raise InputError(f"{path} has no field '{name}'. Its fields are: {', '.join(names)}.")


def copy_with_fields(source: Path, target: Path, fields: Mapping[str, NDArray[Any]], upgrade: bool = False) -> None:
    """Copy a cloud with its order, attributes, waveforms and coordinate system, setting `fields` (name -> (N,)).

    A name the cloud lacks becomes an extra dimension of the array's dtype. The target is compressed when it ends in
    `.laz`. Point formats 0-5 become their LAS 1.4 equivalents on `upgrade`, or when a `classification` exceeds 31.
    """
    original = read_header(source)
    header = deepcopy(original)
    for name, values in fields.items():
        if len(values) != header.point_count:
            raise ValueError(f"'{name}' has {len(values):,} values, but {source} has {header.point_count:,} points.")
    upgrade = upgrade or ("classification" in fields and fields["classification"].max(initial=0) > 31)
    if upgrade and header.point_format.id in _MODERN_FORMATS:
        point_format = laspy.PointFormat(_MODERN_FORMATS[header.point_format.id])
        point_format.dimensions.extend(header.point_format.extra_dimensions)
        header.set_version_and_point_format(laspy.header.Version(1, 4), point_format)
    elif header.point_format.id not in VERSION_TO_POINT_FMT.get(str(header.version), ()):  # laspy writes no LAS 1.0
        header.version = laspy.header.Version.from_str(preferred_file_version_for_point_format(header.point_format.id))
    # A COPC index describes the source's byte layout, which the copy does not have.
    header.vlrs = [record for record in header.vlrs if record.user_id != "copc"]
    if header.point_format.id >= 6:
        las_records.state_crs_as_wkt(header, source)
    extended = laspy.vlrs.vlrlist.VLRList(
        record
        for record in header.evlrs or []
        if record.user_id != "copc" and record.record_id != las_records.WAVEFORM_RECORD_ID
    )
    header.evlrs, header.number_of_evlrs, header.start_of_first_evlr = None, 0, 0
    header.start_of_waveform_data_packet_record = 0
    _add_missing_dimensions(header, fields)
    las_records.fix_extra_fields(header, las_records.extra_field_descriptors(original), fields)

    with staged(target) as partial:
        with _writer(partial, header) as writer:
            start = 0
            for chunk in read_chunks(source):
                points = _in_format(chunk, header)
                for name, values in fields.items():
                    points[name] = values[start : start + len(points)]
                writer.write_points(points)
                start += len(points)
            if extended:
                writer.write_evlrs(extended)
        las_records.append_waveforms(source, original, partial)
        las_records.copy_waveform_file(source, original, target)


def write_points(
    target: Path,
    xyz: NDArray[np.float64],
    fields: Mapping[str, NDArray[Any]],
    scale: float = 0.001,
    crs: pyproj.CRS | None = None,
) -> None:
    """Write (N, 3) positions as a new LAS 1.4 cloud, in steps of `scale`. `fields` may hold 16-bit red, green, blue."""
    header = laspy.LasHeader(version="1.4", point_format=7 if fields.keys() & {"red", "green", "blue"} else 6)
    header.scales = np.full(3, scale)
    header.offsets = np.floor(xyz.min(axis=0)) if len(xyz) else np.zeros(3)
    if len(xyz) and looks_like_degrees(xyz.min(axis=0), xyz.max(axis=0), header.scales):
        header.scales[:2], header.offsets[:2] = _STEP_IN_DEGREES, xyz[:, :2].min(axis=0).round(2)
    if not ((xyz.max(axis=0, initial=-np.inf) - header.offsets) / header.scales < 2**31).all():
        raise InputError(f"{target}: the points are not finite, or span more than LAS holds in steps of {scale}.")
    if len(fields.keys() - set(header.point_format.dimension_names)) > _MOST_EXTRA_FIELDS:
        raise InputError(f"The cloud has {len(fields)} fields, and LAS holds {_MOST_EXTRA_FIELDS}. Export fewer.")
    las_records.state_crs_as_wkt(header, target, crs)
    _add_missing_dimensions(header, fields)
    las_records.fix_extra_fields(header, {}, fields)
    with staged(target) as partial, _writer(partial, header) as writer:
        for start in range(0, len(xyz), CHUNK_POINTS):
            rows = slice(start, start + CHUNK_POINTS)
            points = laspy.ScaleAwarePointRecord.zeros(len(xyz[rows]), header=header)
            points.X, points.Y, points.Z = np.rint((xyz[rows] - header.offsets) / header.scales).astype(np.int32).T
            points.return_number[:] = 1
            points.number_of_returns[:] = 1
            for name, values in fields.items():
                points[name] = values[rows]
            writer.write_points(points)


def _add_missing_dimensions(header: laspy.LasHeader, fields: Mapping[str, NDArray[Any]]) -> None:
    present = set(header.point_format.dimension_names)
    missing = [laspy.ExtraBytesParams(name, values.dtype) for name, values in fields.items() if name not in present]
    if missing:
        header.add_extra_dims(missing)


def _in_format(chunk: laspy.ScaleAwarePointRecord, header: laspy.LasHeader) -> laspy.ScaleAwarePointRecord:
    if chunk.point_format == header.point_format:
        return chunk
    points = laspy.ScaleAwarePointRecord.zeros(len(chunk), header=header)
    wanted = set(header.point_format.dimension_names)
    for name in chunk.point_format.dimension_names:
        if name in chunk.array.dtype.names and name in points.array.dtype.names:
            points.array[name] = chunk.array[name]  # as stored, so that scaled fields are not rounded again
        elif name in wanted:
            points[name] = np.asarray(chunk[name])
        elif name == "scan_angle_rank":
            points["scan_angle"] = np.rint(chunk[name] / _SCAN_ANGLE_STEP).astype(np.int16)
    return points


def _writer(path: Path, header: laspy.LasHeader) -> laspy.LasWriter:
    compress = path.suffix.lower() == ".laz"
    return laspy.open(path, "w", header=header, do_compress=compress, encoding_errors="ignore")
