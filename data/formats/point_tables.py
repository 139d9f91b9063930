"""PLY and PCD files: a text header, then a table with a row for each point, in text or in binary.

Only the headers are parsed here, and NumPy reads the tables. Whatever is wrong with a file raises a ValueError.
"""

import io
import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

Columns = dict[str, NDArray[Any]]

_LONGEST_HEADER = 2**20  # bytes
_PLY_BYTE_ORDERS: dict[str, Any] = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_PLY_TYPES = {"float": "float32", "int": "int32", "uint": "uint32", "char": "int8", "uchar": "uint8"}  # NumPy's differ
_PCD_DEFAULTS = {"SIZE": "4", "TYPE": "F", "COUNT": "1"}
_MOST_COLUMNS = 4096  # PCL's longest descriptor has 1,980
_BEST_LZF_RATIO = 90


class _Property(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    length: struct.Struct | None = None  # of a list, which is skipped


def read_ply(file: BinaryIO, check_count: Callable[[int], None]) -> Columns:
    """The vertices' scalar properties."""
    lines = _header(file, rb"end_header")
    encoding = next((words[1] for words in lines if words[0] == "format"), None)
    if lines[0][0].lower() != "ply" or encoding not in _PLY_BYTE_ORDERS:
        raise ValueError("it does not begin with `ply` and a format")
    order, is_text = _PLY_BYTE_ORDERS[encoding], encoding == "ascii"
    elements: list[tuple[str, int, list[_Property]]] = []
    for key, *words in lines:
        if key == "element":
            elements.append((words[0], int(words[1]), []))
        elif key == "property":
            *length, dtype = (
                np.dtype(_PLY_TYPES.get(word.lower(), word.lower())) for word in words[words[0] == "list" : -1]
            )
            counter = struct.Struct(order + length[0].char) if length else None
            elements[-1][2].append(_Property(words[-1], dtype.newbyteorder(order), counter))
    _require_bytes(file, sum(count * _least_bytes(properties, is_text) for _, count, properties in elements))
    text = _lines(file)
    for name, count, properties in elements:
        check_count(count if name == "vertex" else 0)
        scalars = [(p.name, p.dtype) for p in properties if not p.length]
        has_lists = len(scalars) < len(properties)
        if is_text:
            rows = islice(text, count)
            table = _text_table(_text_scalars(rows, properties) if has_lists else rows, scalars, count)
        else:
            table = _binary_table(_binary_scalars(file, properties, count) if has_lists else file, scalars, count)
        if name == "vertex":
            return table
    return {}


def read_pcd(file: BinaryIO, check_count: Callable[[int], None]) -> Columns:
    """A field of several values becomes `name__0000`, `name__0001` and so on, and packed colour three bytes."""
    header = {key.upper(): words for key, *words in _header(file, rb"DATA[ \t]+\w+")}
    if not (names := header.get("FIELDS") or header.get("COLUMNS")):  # the first versions' word
        raise ValueError("its header names no FIELDS")
    sizes, kinds, widths = (header.get(key, [usual] * len(names)) for key, usual in _PCD_DEFAULTS.items())
    count = int(header["POINTS"][0]) if "POINTS" in header else int(header["WIDTH"][0]) * int(header["HEIGHT"][0])
    if not len(names) == len(sizes) == len(kinds) == len(widths) or sum(abs(int(n)) for n in widths) > _MOST_COLUMNS:
        raise ValueError(f"FIELDS, SIZE, TYPE and COUNT differ in length, or give a point over {_MOST_COLUMNS} values")
    encoding = header["DATA"][0].lower()
    fields = [
        [
            (
                f"_{place}_{index}" if name == "_" else name + f"__{index:04}" * (width != "1"),
                np.dtype(f"<{kind}{size}"),
            )
            for index in range(int(width))
        ]
        for place, (name, size, kind, width) in enumerate(zip(names, sizes, map(str.lower, kinds), widths, strict=True))
    ]
    layout = [column for field in fields for column in field]
    row_bytes = {"ascii": len(layout), "binary": np.dtype(layout).itemsize}.get(encoding)
    _require_bytes(file, count * row_bytes if row_bytes else count * np.dtype(layout).itemsize // _BEST_LZF_RATIO)
    check_count(count)
    if encoding == "ascii":
        columns = _text_table(islice(_lines(file), count), layout, count)
    elif encoding == "binary" or not count:
        columns = _binary_table(file, layout, count)
    else:  # each field's values lie together
        table = _decompressed(file, count * np.dtype(layout).itemsize)
        columns = {name: values for field in fields for name, values in _binary_table(table, field, count).items()}
    for name in [name for name, values in columns.items() if name.lower() in ("rgb", "rgba")]:
        blue, green, red, _ = np.ascontiguousarray(_packed(columns.pop(name))).view(np.uint8).reshape(-1, 4).T
        columns |= {"red": red, "green": green, "blue": blue}
    return {name: values for name, values in columns.items() if not name.startswith("_")}  # those are padding


def _packed(colours: NDArray[Any]) -> NDArray[Any]:
    """Four bytes for each point. PCL calls them a float, and in text may write their value as a whole number."""
    with np.errstate(invalid="ignore"):
        is_whole = (colours == np.rint(colours)).all() and 0 <= colours.min(initial=0) <= colours.max(initial=0) < 2**32
    return colours.astype("<u4") if is_whole else colours.astype(f"<{colours.dtype.kind}4")


def _decompressed(file: BinaryIO, expected_bytes: int) -> BinaryIO:
    import lzf

    stored, whole = struct.unpack("<II", file.read(8))
    _require_bytes(file, stored)
    if whole < expected_bytes or whole > stored * _BEST_LZF_RATIO:
        raise ValueError(f"its points take {expected_bytes:,} bytes, and its compressed data claim {whole:,}")
    return io.BytesIO(lzf.decompress(file.read(stored), whole) or b"")


def _header(file: BinaryIO, last_line: bytes) -> list[list[str]]:
    """The words of each line. The file is left at the table."""
    start = file.read(_LONGEST_HEADER)
    end = re.search(rb"[\r\n][ \t]*" + last_line + rb"[ \t]*(\r\n|\n|\r|\Z)", start, re.IGNORECASE)
    if end is None:
        raise ValueError("it has no whole header")
    file.seek(end.end())
    return [line.split() for line in start[: end.end()].decode("utf-8-sig", "replace").splitlines() if line.strip()]


def _least_bytes(properties: list[_Property], is_text: bool) -> int:
    """Of a row."""
    return len(properties) if is_text else sum(p.length.size if p.length else p.dtype.itemsize for p in properties)


def _require_bytes(file: BinaryIO, count: int) -> None:
    """Before anything is allocated, since a damaged header may claim any size."""
    if not 0 <= count <= (left := os.fstat(file.fileno()).st_size - file.tell()):
        raise ValueError(f"its header describes at least {count:,} bytes, and {left:,} follow")


def _lines(file: BinaryIO) -> Iterator[str]:
    with io.TextIOWrapper(file, "latin-1") as text:
        yield from (line.replace(",", " ") for line in text if line.strip())


def _text_scalars(lines: Iterable[str], properties: list[_Property]) -> Iterator[str]:
    for line in lines:
        cells, kept, at = line.split(), [], 0
        for column in properties:
            kept += [] if column.length else [cells[at]]
            at += 1 + (int(cells[at]) if column.length else 0)
        yield " ".join(kept)


def _binary_scalars(file: BinaryIO, properties: list[_Property], count: int) -> BinaryIO:
    kept = io.BytesIO()
    for _ in range(count if properties else 0):
        for _, dtype, length in properties:
            if length:
                file.seek(length.unpack(file.read(length.size))[0] * dtype.itemsize, os.SEEK_CUR)
            else:
                kept.write(file.read(dtype.itemsize))
    kept.seek(0)
    return kept


def _text_table(lines: Iterable[str], layout: list[tuple[str, np.dtype[Any]]], count: int) -> Columns:
    """Positions stay doubles whatever the header says: programs declare floats, and write map coordinates in full."""
    if not (count and layout):
        sum(1 for _ in lines)
        return {name: np.empty(0, dtype) for name, dtype in layout}
    rows = np.loadtxt(lines, [(name, dtype if dtype.itemsize == 8 else "f8") for name, dtype in layout], ndmin=1)
    if len(rows) != count:
        raise ValueError(f"it holds {len(rows):,} of its {count:,} points")
    columns = {}
    for name, dtype in layout:
        with np.errstate(all="ignore"):
            declared = rows[name].astype(dtype)
        fits = name.lower() not in ("x", "y", "z") if dtype.kind == "f" else (declared == rows[name]).all()
        columns[name] = declared if fits else rows[name]
    return columns


def _binary_table(file: BinaryIO, layout: list[tuple[str, np.dtype[Any]]], count: int) -> Columns:
    if not layout:
        return {}
    rows = np.frombuffer(file.read(count * np.dtype(layout).itemsize), layout, count)
    return {name: rows[name] for name, _ in layout}
