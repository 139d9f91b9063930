"""The container of UNet Studio's `.nz` models: gzipped, little-endian MATLAB level-4 records."""

import gzip
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines.errors import InputError

Records = dict[str, NDArray[Any]]

MAX_BYTES = 2**30  # unpacked
_HEADER = struct.Struct("<5I")  # type, rows, columns, 0, length of the name
_DTYPES = {0: "<f8", 10: "<f4", 20: "<i4", 30: "<i2", 40: "<u2", 50: "u1", 51: "u1", 60: "<u8"}
_TYPE_CODES = {np.dtype(dtype): code for code, dtype in reversed(_DTYPES.items())}
_QUANTISED_ABOVE = 1024  # values
_LEVELS = 255.99


def read_records(path: Path) -> Records:
    """Flat arrays by name, with 8-bit tensors restored to float32."""
    try:
        with gzip.open(path) as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read as a .nz model ({error}). Check the path, or fetch it again."
        ) from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} unpacks to more than {MAX_BYTES:,} bytes, the limit for a model. Check the path.")
    records: Records = {}
    offset = 0
    while offset < len(content):
        try:
            code, rows, columns, _, name_length = _HEADER.unpack_from(content, offset)
            start = offset + _HEADER.size + name_length
            values = np.frombuffer(content, _DTYPES[code], rows * columns, start)
        except (struct.error, KeyError, ValueError, OverflowError) as error:
            raise InputError(f"{path} is cut short or not a .nz model (at byte {offset}). Fetch it again.") from error
        records[content[offset + _HEADER.size : start].rstrip(b"\0").decode(errors="replace")] = values
        offset = start + values.nbytes
    for name in [name for name in records if f"{name}.slope" in records and f"{name}.inter" in records]:
        slope, intercept = records.pop(f"{name}.slope"), records.pop(f"{name}.inter")
        records[name] = (records[name] * (slope * (_LEVELS / 255)) + intercept).astype(np.float32)
    return records


def write_records(path: Path, records: Mapping[str, str | NDArray[Any]]) -> None:
    """An array's first axis becomes the columns. Empty values are left out, and large tensors stored in 8 bits."""
    chunks = []
    for name, value in records.items():
        if not len(value):
            continue
        if isinstance(value, str):
            chunks.append(_record(name, np.frombuffer(value.encode() + b"\0", np.uint8)))
        elif name.startswith("tensor") and value.size > _QUANTISED_ABOVE:
            slope = (value.max() - value.min()) / np.float32(_LEVELS)
            chunks.append(_record(name, np.floor((value - value.min()) / (slope or 1)).astype(np.uint8)))
            chunks += [_record(f"{name}.slope", np.array([slope])), _record(f"{name}.inter", np.array([value.min()]))]
        else:
            chunks.append(_record(name, value))
    path.write_bytes(gzip.compress(b"".join(chunks), mtime=0))


def text_of(records: Records, name: str, default: str = "") -> str:
    return records[name].tobytes().split(b"\0")[0].decode(errors="replace") if name in records else default


def _record(name: str, values: NDArray[Any]) -> bytes:
    header = _HEADER.pack(_TYPE_CODES[values.dtype], values.size // len(values), len(values), 0, len(name) + 1)
    return header + name.encode() + b"\0" + values.tobytes()
