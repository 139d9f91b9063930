"""A LAS file's records, where laspy trusts or loses them: sizes, the coordinate system, extra fields, waveforms."""

import shutil
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import laspy
import numpy as np
import pyproj
from laspy.vlrs.known import WktCoordinateSystemVlr
from numpy.typing import NDArray

from data.formats.crs import geotiff_keys, read_crs, stated_wkt
from engines.errors import warn
from engines.files import staged

WAVEFORM_RECORD_ID = 65535

# Byte positions, from the LAS 1.4 specification: in an extra field's descriptor, and in the file's header.
_TYPE, _OPTIONS, _NAME, _MINIMUM, _MAXIMUM = 2, 3, slice(4, 36), 64, 88
_HAS_RANGE, _IS_SCALED = 0b00110, 0b11000
_MINOR_VERSION, _POINTS_START, _WAVEFORM_POINTER, _EXTENDED_RECORDS = 25, 96, 227, 235
_SHORTEST_RECORD = 54
_RECORD_HEADER = struct.Struct("<18xHQ32x")  # of an extended record: its id, and the length that follows
_COPY_BYTES = 2**24


def check_sizes(file: BinaryIO) -> None:
    """laspy reads as many records, and as long ones, as a damaged header asks for. Raises a ValueError."""
    start, size = file.read(_EXTENDED_RECORDS + 12).ljust(_EXTENDED_RECORDS + 12, b"\0"), file.seek(0, 2)
    points_start, count = struct.unpack_from("<II", start, _POINTS_START)
    place, extended = struct.unpack_from("<QI", start, _EXTENDED_RECORDS) if start[_MINOR_VERSION] >= 4 else (0, 0)
    if start.startswith(b"LASF"):  # laspy names anything else
        if points_start > size or count * _SHORTEST_RECORD > points_start or extended * _RECORD_HEADER.size > size:
            raise ValueError(f"its header claims more records than {size:,} bytes hold")
        if any(length > size for _, _, length in _extended_records(file, place, extended)):
            raise ValueError("an extended record is longer than the file")
    file.seek(0)


def _extended_records(file: BinaryIO, start: int, count: int) -> Iterator[tuple[int, int, int]]:
    """The id, position and whole length of each."""
    size = file.seek(0, 2)
    for _ in range(count):
        file.seek(min(start, size))
        record_id, length = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size).ljust(_RECORD_HEADER.size, b"\0"))
        yield record_id, start, _RECORD_HEADER.size + length
        start += _RECORD_HEADER.size + length


def state_crs_as_wkt(header: laspy.LasHeader, path: Path, system: pyproj.CRS | None = None) -> None:
    """Point formats 6 to 10 may use WKT alone, and readers look for it only when the header's flag is set."""
    if not stated_wkt(header):
        system = system or read_crs(header)
        if system is not None:
            kept = [record for record in header.vlrs if record.user_id != "LASF_Projection"]
            # The specification asks for WKT 1, which cannot express every system.
            try:
                wkt = system.to_wkt("WKT1_GDAL")
            except pyproj.exceptions.CRSError:
                wkt = system.to_wkt()
            header.vlrs = [*kept, WktCoordinateSystemVlr(wkt)]
        elif geotiff_keys(header):
            warn(f"{path}: its GeoTIFF keys name no coordinate system. They are kept, but readers may ignore them.")
            return
    header.global_encoding.wkt = True


def extra_field_descriptors(header: laspy.LasHeader) -> dict[str, bytes]:
    records = header.vlrs.get("ExtraBytesVlr")
    descriptors = [bytes(field) for record in records for field in record.extra_bytes_structs]
    return {descriptor[_NAME].partition(b"\0")[0].decode(): descriptor for descriptor in descriptors}


def fix_extra_fields(header: laspy.LasHeader, source: Mapping[str, bytes], written: Mapping[str, NDArray[Any]]) -> None:
    """Gives each field its `source` descriptor back, and each `written` one its range. Change the header no further.

    The record becomes plain bytes, because laspy would replace every range by the first point's value.
    """
    descriptors = []
    for name, fresh in extra_field_descriptors(header).items():
        descriptor = bytearray(source.get(name, fresh))
        if descriptor[_TYPE] and (name in written or name not in source):  # without a type, the options are a length
            descriptor[_OPTIONS] &= ~_HAS_RANGE
            values = written.get(name, np.zeros(0))
            if values.size and not descriptor[_OPTIONS] & _IS_SCALED and np.isfinite(values).all():
                layout, cast = {"f": ("<d", float), "i": ("<q", int), "u": ("<Q", int)}[
                    header.point_format.dimension_by_name(name).dtype.base.kind
                ]
                struct.pack_into(layout, descriptor, _MINIMUM, cast(values.min()))
                struct.pack_into(layout, descriptor, _MAXIMUM, cast(values.max()))
                descriptor[_OPTIONS] |= _HAS_RANGE
        descriptors.append(descriptor)
    if descriptors:
        header.vlrs.extract("ExtraBytesVlr")
        header.vlrs.append(laspy.VLR("LASF_Spec", 4, "Extra Bytes Record", b"".join(descriptors)))


def append_waveforms(source: Path, header: laspy.LasHeader, target: Path) -> None:
    """Moves the source's waveform record, if it has one, to the end of the finished `target`, and points at it."""
    with source.open("rb") as reader, target.open("r+b") as writer:
        found = _find_waveforms(reader, header)
        if found is None:
            if header.global_encoding.waveform_data_packets_internal:
                warn(f"{source} says that it holds waveforms, but has none.")
            return
        start, remaining = writer.seek(0, 2), found[1]
        reader.seek(found[0])
        while block := reader.read(min(remaining, _COPY_BYTES)):
            remaining -= writer.write(block)
        writer.seek(0)
        written = laspy.LasHeader.read_from(writer)
        writer.seek(_WAVEFORM_POINTER)
        writer.write(struct.pack("<Q", start))
        if written.version.minor >= 4:  # where it counts among the extended records
            first = written.start_of_first_evlr if written.number_of_evlrs else start
            writer.seek(_EXTENDED_RECORDS)
            writer.write(struct.pack("<QI", first, written.number_of_evlrs + 1))


def _find_waveforms(file: BinaryIO, header: laspy.LasHeader) -> tuple[int, int] | None:
    """The record's position and length, at the header's pointer or among the extended records."""
    for start, count in (
        (header.start_of_waveform_data_packet_record, 1),
        (header.start_of_first_evlr, header.number_of_evlrs),
    ):
        for record_id, place, length in _extended_records(file, start, count if start else 0):
            if record_id == WAVEFORM_RECORD_ID:
                return place, length
    return None


def copy_waveform_file(source: Path, header: laspy.LasHeader, target: Path) -> None:
    """External waveforms are found by the cloud's own name, so a renamed copy needs its own."""
    if not header.global_encoding.waveform_data_packets_external:
        return
    found = [ending for ending in (".wdp", ".WDP", ".wdz") if source.with_suffix(ending).is_file()]
    if not found:
        warn(f"{source} keeps its waveforms in {source.with_suffix('.wdp').name}, which is not beside it.")
    for ending in found:
        with staged(target.with_suffix(ending)) as partial:
            shutil.copyfile(source.with_suffix(ending), partial)
