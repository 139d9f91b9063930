"""Point clouds in PLY, PCD and E57 files, read whole."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from data.formats.isolation import isolated
from data.formats.point_tables import Columns, read_pcd, read_ply
from engines.errors import InputError, warn

POINT_SUFFIXES = (".ply", ".pcd", ".e57")

_USUAL_NAMES = ("x", "y", "z", "red", "green", "blue", "intensity")
_COARSE_STEP = 0.03  # between neighbouring float32 values, from about 260,000 on


class Points(NamedTuple):
    xyz: NDArray[np.float64]  # (N, 3) in the file's order; NaN where the scanner recorded no return
    fields: Columns  # each (N,); colours are red, green and blue, as stored


def read_points(path: Path, max_points: int | None = None) -> Points:
    """An E57 file's scans are joined, each moved by its pose."""
    kind, check = path.suffix.lower(), partial(check_count, path, limit=max_points)
    with naming_damage(path, f"a {kind[1:].upper()} cloud"), path.open("rb") as file:
        stated = _read_e57(path, check) if kind == ".e57" else (read_ply if kind == ".ply" else read_pcd)(file, check)
    usual = {name: name.lower() for name in stated if name.lower() in _USUAL_NAMES and name.lower() not in stated}
    columns = {usual.get(name, name): values for name, values in stated.items()}
    if not columns.keys() >= set("xyz"):
        raise InputError(f"{path} has no x, y and z. Its fields are: {', '.join(list(columns)[:20]) or 'none'}.")
    axes = [columns.pop(axis) for axis in "xyz"]
    with np.errstate(all="ignore"):
        xyz = np.stack(axes, axis=1, dtype=np.float64)
        step = np.spacing(np.abs(xyz).max(initial=0, where=np.isfinite(xyz)).astype(np.float32))
    if axes[0].dtype.itemsize == 4 and axes[0].dtype.kind == "f" and step > _COARSE_STEP:
        warn(
            f"{path} holds map coordinates as 32-bit floats, in steps of {step:.2g}. Export it with doubles, or as LAS."
        )
    return Points(xyz, columns)


@contextmanager
def naming_damage(path: Path, kind: str, *own_errors: type[Exception]) -> Iterator[None]:
    """Turns what a parser raises into an error about the file."""
    damage: tuple[type[Exception], ...] = (LookupError, ValueError, TypeError, ArithmeticError, struct.error)
    damage += own_errors
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error
    except damage as error:
        cause = str(error).strip().partition("\n")[0].partition("; use `usecols`")[0]
        raise InputError(f"{path} is truncated, damaged or not {kind} ({cause}). Copy or export it again.") from error


def check_count(path: Path, count: int, limit: int | None) -> None:
    if limit is not None and count > limit:
        raise InputError(f"{path} has {count:,} points, and the limit is {limit:,}. Thin it, or split it.")


def _read_e57(path: Path, check: Callable[[int], None]) -> Columns:
    from data.formats.e57 import read_scans

    items = isolated(read_scans, path.absolute())
    check(next(items))
    scans = list(items)
    names = dict.fromkeys(["x", "y", "z", *(name for scan in scans for name in scan)])
    return {name: np.concatenate([[], *(scan.get(name, np.zeros(len(scan["x"]))) for scan in scans)]) for name in names}
