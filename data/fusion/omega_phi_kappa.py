"""Photogrammetric pose tables: `id X Y Z omega phi kappa [r11 ... r33]`, in degrees, or a CSV with a header."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from data.formats.tables import Row, Sheet, is_total, read_sheet
from data.fusion.cameras import Camera, Lens
from data.fusion.scene_parts import parsing
from engines.errors import InputError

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
    "lens": ("camera", "cameraid", "cameraname", "cameramodel", "sensor", "sensorid", "calibration", "lens"),
} | {name: (name,) for name in _MATRIX}
_UNIT = re.compile(r"\s*[(\[].*?[)\]]|[_ ](m|deg|degrees|rad|radians|gon|grad)$")
_DEGREES_IN = {"deg": 1.0, "°": 1.0, "rad": 180 / math.pi, "gon": 0.9}
# Photogrammetry's camera looks along -z, with y up.
_FLIP = np.diag([1.0, -1.0, -1.0])
_LAYOUT = "Each row needs: id, X, Y, Z, omega, phi, kappa (degrees), in that order or under a header with these names."


def read_pose_table(path: Path, lens: Callable[[str], Lens]) -> tuple[list[Camera], list[str]]:
    """The cameras, and warnings. `lens` is given the row's `camera` cell, which is empty if there is no such column."""
    sheet = _read_sheet(path)
    header_row, header = next(((row, found) for row in sheet.rows if (found := _header(path, row))), (None, {}))
    unit = _stated_unit(path, header_row.cells[header["omega"]]) if header_row else None
    cameras: dict[str, Camera] = {}
    largest = 0.0
    for row in sheet.rows:
        is_title = header_row and not _is_comment(header_row) and row.line < header_row.line and not _is_pose_row(row)
        if _is_comment(row) or is_title or (header_row and row.cells == header_row.cells):
            continue
        with parsing(f"{path} has a row that cannot be read, on line {row.line}", _LAYOUT):
            if not (stated := _named_cells(row.cells, header)):
                continue
            camera = _camera(sheet, stated, lens, unit or 1.0)
        if cameras.setdefault(camera.name, camera) is not camera:
            raise InputError(f"{path}, line {row.line}: {camera.name} has a second pose. Keep one row per photo.")
        if unit is None and not stated.keys() >= set(_MATRIX):  # a matrix confirms the unit
            largest = max(largest, *(abs(sheet.number(stated[name])) for name in _COLUMNS[4:]))
    if not cameras:
        raise InputError(f"{path} holds no poses. {_LAYOUT}")
    # Whatever its heading, a flight in radians stays within 2π. In degrees, only one level strip to the east does.
    doubt = (
        f"No angle in {path.name} is over {largest:.3g}, so they may be radians, and were read as degrees. State the "
        "unit in a header: omega[rad] or omega[deg]."
    )
    return list(cameras.values()), [doubt] * (0.05 < largest < 6.3)


def _stated_unit(path: Path, heading: str) -> float | None:
    """In degrees. Omega's holds for all three angles."""
    if re.search("grad|mrad|mgon", heading.lower()):  # a Grad is a degree in German, and a grad is a gon in English
        raise InputError(f"{path} has the column '{heading}'. Give the angles as omega[deg], omega[rad] or omega[gon].")
    return next((degrees for name, degrees in _DEGREES_IN.items() if name in heading.lower()), None)


def write_poses(path: Path, cameras: Sequence[Camera]) -> None:
    rows = ["# PhotoID, X, Y, Z, Omega, Phi, Kappa"]
    for camera in cameras:
        angles = Rotation.from_matrix((_FLIP @ camera.rotation).T).as_euler("XYZ", degrees=True)
        rows.append("\t".join([camera.name, *(f"{value:.8f}" for value in (*camera.centre, *angles))]))
    path.write_text("\n".join(rows) + "\n", encoding="utf-8")


def _read_sheet(path: Path) -> Sheet:
    def is_header(cells: list[str]) -> bool:
        return bool(_header(path, Row(0, cells)))

    sheet = read_sheet(path, is_header)
    is_single_quoted = any(cell.startswith("'") for row in sheet.rows if not row.is_comment for cell in row.cells)
    return read_sheet(path, is_header, quote="'") if is_single_quoted else sheet


def _is_comment(row: Row) -> bool:
    return row.is_comment or row.cells[0].startswith("#")


def _header(path: Path, row: Row) -> dict[str, int]:
    """Each column's position, if this row is a header; otherwise nothing."""
    cells = [cell.lower() for cell in row.cells]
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
    if missing := [column for column in _COLUMNS if column not in found]:
        if _is_comment(row) and not re.search("longitude|latitude", " ".join(cells)):
            return {}  # prose
        raise InputError(f"{path}: the header lacks {', '.join(missing)}, in the cloud's coordinates. {_LAYOUT}")
    return {column: position for column, position in found.items() if column != "lens" or position != found["id"]}


def _is_pose_row(row: Row) -> bool:
    return sum(bool(re.fullmatch(r"[-+\d.,eE]+", cell)) for cell in row.cells) >= 6


def _named_cells(cells: list[str], header: dict[str, int]) -> dict[str, str]:
    """Nothing for a spreadsheet's total, and for a photo that is listed with empty cells, as an unaligned one is."""
    columns = header or {name: index for index, name in enumerate(_COLUMNS + _MATRIX)}
    while not header and not cells[-1]:
        cells = cells[:-1]
    stated = {name: cells[position] for name, position in columns.items() if position < len(cells)}
    if is_total(cells[0]) or is_total(stated.get("id", "")):
        return {}
    if not header and len(cells) not in (7, 16):
        raise ValueError(f"it has {len(cells)} values, not 7 or 16")
    if not stated.keys() >= set(_COLUMNS):
        raise ValueError(f"it has only {len(cells)} values")
    if not any(stated[name] for name in _COLUMNS[1:]):
        return {}
    if not stated["id"]:
        raise ValueError("it names no photo")
    return stated


def _camera(sheet: Sheet, stated: dict[str, str], lens: Callable[[str], Lens], unit: float) -> Camera:
    x, y, z, *angles = (sheet.number(stated[name]) for name in _COLUMNS[1:])
    matrix = Rotation.from_euler("XYZ", unit * np.array(angles), degrees=True).as_matrix().T
    terms = [sheet.number(stated[name]) for name in _MATRIX if name in stated]
    if len(terms) == len(_MATRIX) and np.abs(np.reshape(terms, (3, 3)) - matrix).max() > 0.01:
        raise ValueError("r11 to r33 are not the rotation that its angles give")
    return Camera(stated["id"], lens(stated.get("lens", "")), _FLIP @ matrix, np.array([x, y, z]))
