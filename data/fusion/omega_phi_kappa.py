"""Photogrammetric pose tables: `id X Y Z omega phi kappa [r11 ... r33]`, in degrees, or a CSV with a header."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from data.fusion.cameras import Camera, Lens
from data.input_errors import InputError
from data.tables import Row, Sheet, is_total, read_sheet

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
# Photogrammetry's camera looks along -z, with y up.
_FLIP = np.diag([1.0, -1.0, -1.0])
_LAYOUT = "Each row needs: id, X, Y, Z, omega, phi, kappa (degrees), in that order or under a header with these names."


def read_poses(path: Path, lens: Lens | Callable[[str], Lens]) -> list[Camera]:
    """`lens` may be a function of the row's `camera` cell, which is empty where the table has no such column."""
    sheet = _read_sheet(path)
    header_row, header = next(((row, found) for row in sheet.rows if (found := _header(path, row))), (None, {}))
    cameras: dict[str, Camera] = {}
    for row in sheet.rows:
        is_title = header_row and not _is_comment(header_row) and row.line < header_row.line and not _is_pose_row(row)
        if _is_comment(row) or is_title or (header_row and row.cells == header_row.cells):
            continue
        try:
            camera = _camera(sheet, row.cells, header, lens)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{path}, line {row.line}: {error}. {_LAYOUT}") from error
        if camera and cameras.setdefault(camera.name, camera) is not camera:
            raise InputError(f"{path}, line {row.line}: {camera.name} has a second pose. Keep one row per photo.")
    if not cameras:
        raise InputError(f"{path} holds no poses. {_LAYOUT}")
    return list(cameras.values())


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
    if re.search(r"rad|gon", cells[found["omega"]]):
        raise InputError(f"{path} has the column '{cells[found['omega']]}'. Export the angles in degrees.")
    if missing := [column for column in _COLUMNS if column not in found]:
        if _is_comment(row) and not re.search("longitude|latitude", " ".join(cells)):
            return {}  # prose
        raise InputError(f"{path}: the header lacks {', '.join(missing)}, in the cloud's coordinates. {_LAYOUT}")
    return {column: position for column, position in found.items() if column != "lens" or position != found["id"]}


def _is_pose_row(row: Row) -> bool:
    return sum(bool(re.fullmatch(r"[-+\d.,eE]+", cell)) for cell in row.cells) >= 6


def _camera(
    sheet: Sheet, cells: list[str], header: dict[str, int], lens: Lens | Callable[[str], Lens]
) -> Camera | None:
    """None for a spreadsheet's total, and for a photo that is listed with empty cells, as an unaligned one is."""
    columns = header or {name: index for index, name in enumerate(_COLUMNS + _MATRIX)}
    while not header and not cells[-1]:
        cells = cells[:-1]
    stated = {name: cells[position] for name, position in columns.items() if position < len(cells)}
    if is_total(cells[0]) or is_total(stated.get("id", "")):
        return None
    if not header and len(cells) not in (7, 16):
        raise ValueError(f"it has {len(cells)} values, not 7 or 16")
    if not stated.keys() >= set(_COLUMNS):
        raise ValueError(f"it has only {len(cells)} values")
    if not any(stated[name] for name in _COLUMNS[1:]):
        return None
    if not stated["id"]:
        raise ValueError("it names no photo")
    x, y, z, *angles = (sheet.number(stated[name]) for name in _COLUMNS[1:])
    matrix = Rotation.from_euler("XYZ", angles, degrees=True).as_matrix().T
    terms = [sheet.number(stated[name]) for name in _MATRIX if name in stated]
    if len(terms) == len(_MATRIX) and np.abs(np.reshape(terms, (3, 3)) - matrix).max() > 0.01:
        raise ValueError("r11 to r33 are not the rotation that its angles give, read as degrees")
    own_lens = lens if isinstance(lens, Lens) else lens(stated.get("lens", ""))
    return Camera(stated["id"], own_lens, _FLIP @ matrix, np.array([x, y, z]))
