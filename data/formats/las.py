"""LAS and LAZ point clouds, read and written a chunk at a time so that memory does not grow with the file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import laspy
import numpy as np
import pyproj
from numpy.typing import NDArray

from data.formats import las_records
from engines.errors import InputError
from engines.files import staged

LAS_SUFFIXES = (".las", ".laz")
CHUNK_POINTS = 1_000_000

_MODERN_FORMATS = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}  # the LAS 1.4 point format that holds each older one
_SCAN_ANGLE_STEP = 0.006  # degrees, in formats 6 and above


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error
    except (laspy.LaspyException, ValueError, RuntimeError) as error:  # lazrs raises a RuntimeError
        raise InputError(f"{path} is truncated, damaged or not LAS/LAZ ({error}). Copy or export it again.") from error


def read_header(path: Path) -> laspy.LasHeader:
    """The header with its variable-length records. An uncompressed file that is cut short is refused here."""
    with _naming_damage(path), laspy.open(path) as reader:
        header = reader.header
    held = max(path.stat().st_size - header.offset_to_point_data, 0) // header.point_format.size
    if not header.are_points_compressed and held < header.point_count:
        raise InputError(
            f"{path} is truncated: it holds {held:,} of its {header.point_count:,} points. Copy or export it again."
        )
    return header


def read_chunks(path: Path, chunk_points: int = CHUNK_POINTS) -> Iterator[laspy.ScaleAwarePointRecord]:
    """The file's points in order. `chunk["intensity"]` gives a field, and `coordinates(chunk)` the positions."""
    read_header(path)
    with _naming_damage(path), laspy.open(path, laz_backend=laspy.LazBackend.LazrsParallel) as reader:
        yield from reader.chunk_iterator(chunk_points)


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
    header = laspy.LasHeader(version="1.4", point_format=7 if "red" in fields else 6)
    header.scales = np.full(3, scale)
    header.offsets = np.floor(xyz.min(axis=0)) if len(xyz) else np.zeros(3)
    if not ((xyz.max(axis=0, initial=-np.inf) - header.offsets) / scale < 2**31).all():
        raise InputError(f"{target}: the points are not finite, or span more than LAS holds in steps of {scale}.")
    las_records.state_crs_as_wkt(header, target, crs)
    _add_missing_dimensions(header, fields)
    las_records.fix_extra_fields(header, {}, fields)
    with staged(target) as partial, _writer(partial, header) as writer:
        for start in range(0, len(xyz), CHUNK_POINTS):
            rows = slice(start, start + CHUNK_POINTS)
            points = laspy.ScaleAwarePointRecord.zeros(len(xyz[rows]), header=header)
            points.X, points.Y, points.Z = np.rint((xyz[rows] - header.offsets) / scale).astype(np.int32).T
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
