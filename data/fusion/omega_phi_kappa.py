"""Photogrammetric pose tables: `id X Y Z omega phi kappa [r11 ... r33]`, in degrees, or a CSV with a header."""

import csv
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from data.fusion.cameras import Camera, Lens
from data.input_errors import InputError
from data.text_files import read_text

_COLUMNS = ("id", "x", "y", "z", "omega", "phi", "kappa")
_MATRIX = tuple(f"r{row}{column}" for row in "123" for column in "123")
# Within a column's aliases, the first that a header has wins: tables often have both a name and a running id.
_ALIASES = {
    "id": ("filename", "imagename", "photoid", "label", "name", "image", "photo", "file", "camera", "imageid", "id"),
    "x": ("xest", "x", "easting", "east", "xeasting", "xs"),
    "y": ("yest", "y", "northing", "north", "ynorthing", "ys"),
    "z": ("zest", "z", "altitude", "elevation", "height", "zaltitude", "zs"),
    "omega": ("omegaest", "omega", "ω"),
    "phi": ("phiest", "phi", "φ"),
    "kappa": ("kappaest", "kappa", "κ"),
} | {name: (name,) for name in _MATRIX}
_UNIT = re.compile(r"\s*[(\[].*?[)\]]|[_ ](m|deg|degrees|rad|radians|gon|grad)$")
_NUMBERS = re.compile(r"[-+\d.,e]+(\s+[-+\d.,e]+)+")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.'’\s])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")  # 2,600,000.5 or 2.600.000,5
# Photogrammetry's camera looks along -z, with y up.
_FLIP = np.diag([1.0, -1.0, -1.0])
_LAYOUT = "Each row needs: id, X, Y, Z, omega, phi, kappa (degrees), in that order or under a header with these names."


def read_poses(path: Path, lens: Lens) -> list[Camera]:
    lines = [(number, line.strip()) for number, line in enumerate(read_text(path).splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line.strip(',;|\t "')]
    header_at, header = next(
        ((number, found) for number, line in lines if (found := _header(path, line))), (0, {})
    )  # fmt: skip
    commented = not header or dict(lines)[header_at].startswith("#")
    cameras: dict[str, Camera] = {}
    for number, line in lines:
        is_title = not commented and number <= header_at and not _is_pose_row(line)
        if line.lstrip('"').startswith("#") or is_title or line.lower().startswith("sep="):
            continue
        try:
            camera = _camera(_cells(line), header, lens)
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}. {_LAYOUT}") from error
        if cameras.setdefault(camera.name, camera) is not camera:
            raise InputError(f"{path}, line {number}: {camera.name} has a second pose. Keep one row per photo.")
    if not cameras:
        raise InputError(f"{path} holds no poses. {_LAYOUT}")
    return list(cameras.values())


def write_poses(path: Path, cameras: Sequence[Camera]) -> None:
    rows = ["# PhotoID, X, Y, Z, Omega, Phi, Kappa"]
    for camera in cameras:
        angles = Rotation.from_matrix((_FLIP @ camera.rotation).T).as_euler("XYZ", degrees=True)
        rows.append("\t".join([camera.name, *(f"{value:.8f}" for value in (*camera.centre, *angles))]))
    path.write_text("\n".join(rows) + "\n", encoding="utf-8")


def _cells(line: str) -> list[str]:
    """Commas come last, since they may be decimal marks. A split that leaves two numbers in a cell is the wrong one."""
    splits = []
    for delimiter in "\t;|,":
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        if delimiter in "\t," and any(map(_NUMBERS.fullmatch, cells[1:])):
            continue
        if len(cells) >= len(_COLUMNS):
            return cells
        splits.append(cells)
    return max(next(csv.reader([" ".join(line.split())], delimiter=" ")), *splits, key=len)


def _header(path: Path, line: str) -> dict[str, int]:
    """Each column's position, if this line is a header; otherwise nothing."""
    cells = _cells(line.lstrip("# ").lower())
    names = [re.sub(r"[\W_]", "", _UNIT.sub("", cell)) for cell in cells]
    found = {
        column: position
        for column, aliases in _ALIASES.items()
        if (position := next((names.index(alias) for alias in aliases if alias in names), None)) is not None
    }
    if {"yaw", "pitch", "roll"} <= set(names) and "omega" not in found:
        raise InputError(f"{path} has yaw, pitch and roll. Export the poses as omega, phi and kappa.")
    if not {"omega", "phi", "kappa"} <= found.keys():
        return {}
    if re.search(r"rad|gon", cells[found["omega"]]):
        raise InputError(f"{path} has the column '{cells[found['omega']]}'. Export the angles in degrees.")
    if missing := [column for column in _COLUMNS if column not in found]:
        if line.startswith("#") and not re.search("longitude|latitude", line.lower()):
            return {}  # prose
        raise InputError(f"{path}: the header lacks {', '.join(missing)}, in the cloud's coordinates. {_LAYOUT}")
    return found


def _is_pose_row(line: str) -> bool:
    return sum(bool(re.fullmatch(r"[-+\d.,eE]+", cell)) for cell in _cells(line)) >= 6


def _number(cell: str) -> float:
    text = cell.replace("−", "-").removesuffix("°")
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"'{cell}' is not a number")
    return value


def _camera(cells: list[str], header: dict[str, int], lens: Lens) -> Camera:
    if not header:
        while cells and not cells[-1]:
            cells.pop()
        if len(cells) not in (7, 16):
            raise ValueError(f"it has {len(cells)} values, not 7 or 16")
    columns = header or {name: index for index, name in enumerate(_COLUMNS + _MATRIX)}
    if len(cells) <= max(columns[name] for name in _COLUMNS):
        raise ValueError(f"it has only {len(cells)} values")
    if not cells[columns["id"]]:
        raise ValueError("it names no photo")
    x, y, z, *angles = (_number(cells[columns[name]]) for name in _COLUMNS[1:])
    matrix = Rotation.from_euler("XYZ", angles, degrees=True).as_matrix().T
    if all(columns.get(name, len(cells)) < len(cells) for name in _MATRIX):
        stated = np.reshape([_number(cells[columns[name]]) for name in _MATRIX], (3, 3))
        if np.abs(stated - matrix).max() > 0.01:
            raise ValueError("r11 to r33 are not the rotation that its angles give, read as degrees")
    return Camera(cells[columns["id"]], lens, _FLIP @ matrix, np.array([x, y, z]))
