"""Pairs of images: listing them, reading them and their initial alignment."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from data.deform.grids import shifted, to_world, upright
from data.deform.scans import Scan, ScanFiles, ScanReader
from data.deform.tables import listed_path, read_table
from data.input_errors import InputError
from data.nifti import Grid

Alignment = Literal["header", "grid_centre", "centre_of_mass"]
OPTIONAL_COLUMNS = ("fixed_labels", "moving_labels", "fixed_points", "moving_points")


@dataclass(frozen=True)
class PairFiles:
    fixed: ScanFiles
    moving: ScanFiles


@dataclass(frozen=True, eq=False)
class Pair:
    fixed: Scan
    moving: Scan
    shift: NDArray[np.float64]  # the initial alignment: RAS millimetres from a fixed point to its moving point

    @property
    def aligned_grid(self) -> Grid:
        """The moving image's grid, moved onto the fixed image."""
        return shifted(self.moving.grid, -self.shift)


def list_pairs(path: Path) -> list[PairFiles]:
    """The rows of a `pairs.csv`, whose paths are relative to its folder."""
    pairs = []
    for line, cells in read_table(path, ("fixed", "moving"), OPTIONAL_COLUMNS):
        files = {column: listed_path(path.parent, cell) for column, cell in cells.items() if cell}
        if missing := {"fixed", "moving"} - files.keys():
            raise InputError(f"{path}, line {line} names no {min(missing)} image. Fill it in or delete the row.")
        scans = [
            ScanFiles(files[role], files.get(f"{role}_labels"), files.get(f"{role}_points"))
            for role in ("fixed", "moving")
        ]
        pairs.append(PairFiles(*scans))
    if not pairs:
        raise InputError(f"{path} lists no pairs. Add a row with a fixed and a moving image.")
    return pairs


def read_pair(files: PairFiles, reader: ScanReader, alignment: Alignment) -> Pair:
    fixed, moving = reader.read(files.fixed), reader.read(files.moving)
    if fixed.points is not None and moving.points is not None and len(fixed.points) != len(moving.points):
        raise InputError(
            f"{files.fixed.points} has {len(fixed.points)} points and {files.moving.points} has {len(moving.points)}. "
            "List the same landmarks in the same order."
        )
    pair = Pair(fixed, moving, _anchor(moving, alignment) - _anchor(fixed, alignment))
    _check_overlap(pair, files)
    return pair


def _anchor(scan: Scan, alignment: Alignment) -> NDArray[np.float64]:
    if alignment == "grid_centre":
        # A whole voxel, so that images of one spacing are aligned without interpolation.
        grid = upright(scan.grid)
        return to_world(grid, (np.array(grid.shape) - 1) // 2)
    if alignment == "centre_of_mass":
        return to_world(scan.grid, ndimage.center_of_mass(scan.scaled))
    return np.zeros(3)


def _check_overlap(pair: Pair, files: PairFiles) -> None:
    fixed, moving = pair.fixed.grid, pair.aligned_grid
    names = f"{files.fixed.image} and {files.moving.image}"
    if len(fixed.shape) == 2:
        normals = [np.cross(*(grid.affine[:3, :2] / grid.spacing).T) for grid in (fixed, moving)]
        if np.linalg.norm(np.cross(normals[0], normals[1])) > 0.01:
            raise InputError(f"{names} are slices in planes that are not parallel. Give them the same orientation.")
    matrix = moving.indices_in(fixed)
    half = np.array(moving.shape) / 2
    offset = matrix[:-1] @ [*(half - 0.5), 1] - (np.array(fixed.shape) - 1) / 2
    if (np.abs(offset) >= np.abs(matrix[:-1, :-1]) @ half + np.array(fixed.shape) / 2).any():
        raise InputError(
            f"{names} do not overlap where their headers put them. Set task.align=grid_centre or "
            "task.align=centre_of_mass."
        )
