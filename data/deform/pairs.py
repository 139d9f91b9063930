"""Pairs of images: listing them, reading them and their initial alignment."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from nibabel.affines import from_matvec
from numpy.typing import NDArray
from scipy import ndimage

from data.deform.grids import to_world, upright
from data.deform.scans import Scan, ScanFiles, ScanReader
from data.formats.scans import Grid
from data.formats.tables import listed_path, read_table
from engines.errors import InputError

Alignment = Literal["header", "grid_centre", "centre_of_mass"]
OPTIONAL_COLUMNS = ("fixed_labels", "moving_labels", "fixed_points", "moving_points", "fixed_mask", "moving_mask")


@dataclass(frozen=True)
class PairFiles:
    fixed: ScanFiles
    moving: ScanFiles


@dataclass(frozen=True, eq=False)
class Pair:
    fixed: Scan
    moving: Scan
    # The alignment: in RAS millimetres, the fixed point p has the moving point linear @ p + shift.
    shift: NDArray[np.float64]
    linear: NDArray[np.float64] = field(default_factory=lambda: np.eye(3))

    @property
    def matrix(self) -> NDArray[np.float64]:
        return from_matvec(self.linear, self.shift)

    def with_matrix(self, matrix: NDArray[np.float64]) -> "Pair":
        return replace(self, shift=matrix[:3, 3], linear=matrix[:3, :3])

    def aligned(self, grid: Grid) -> Grid:
        """A grid that lies with the moving image, moved onto the fixed image."""
        return Grid(grid.shape, np.linalg.solve(self.matrix, grid.affine).astype(np.float64))

    @property
    def aligned_grid(self) -> Grid:
        return self.aligned(self.moving.grid)


def list_pairs(path: Path) -> list[PairFiles]:
    """The rows of a `pairs.csv`, whose paths are relative to its folder."""
    pairs = []
    for line, cells in read_table(path, ("fixed", "moving"), OPTIONAL_COLUMNS):
        files = {column: listed_path(path.parent, cell) for column, cell in cells.items() if cell}
        if missing := {"fixed", "moving"} - files.keys():
            raise InputError(f"{path}, line {line} names no {min(missing)} image. Fill it in or delete the row.")
        scans = [
            ScanFiles(
                files[role], files.get(f"{role}_labels"), files.get(f"{role}_points"), (), files.get(f"{role}_mask")
            )
            for role in ("fixed", "moving")
        ]
        pairs.append(PairFiles(*scans))
    if not pairs:
        raise InputError(f"{path} lists no pairs. Add a row with a fixed and a moving image.")
    return pairs


def read_pair(files: PairFiles, reader: ScanReader, alignment: Alignment, must_overlap: bool = True) -> Pair:
    """Without `must_overlap`, for a caller that will search for the pose, the images may lie far apart."""
    fixed, moving = reader.read(files.fixed), reader.read(files.moving)
    if len(fixed.grid.shape) != len(moving.grid.shape):
        raise InputError(
            f"{files.fixed.image} is {len(fixed.grid.shape)}D and {files.moving.image} is {len(moving.grid.shape)}D. "
            "Give two volumes or two slices."
        )
    if fixed.points is not None and moving.points is not None and len(fixed.points) != len(moving.points):
        raise InputError(
            f"{files.fixed.points} has {len(fixed.points)} points and {files.moving.points} has {len(moving.points)}. "
            "List the same landmarks in the same order."
        )
    pair = Pair(_with_points_as_in(fixed, moving), moving, _anchor(moving, alignment) - _anchor(fixed, alignment))
    _check_overlap(pair, files, must_overlap)
    return pair


def _with_points_as_in(scan: Scan, other: Scan) -> Scan:
    """Landmarks are matched by name where both lists have the same names, and otherwise by their order."""
    places = {name: index for index, name in enumerate(scan.point_names)}
    if scan.points is None or len(places) < len(scan.points) or places.keys() != set(other.point_names):
        return scan
    return replace(
        scan, points=scan.points[[places[name] for name in other.point_names]], point_names=other.point_names
    )


def _anchor(scan: Scan, alignment: Alignment) -> NDArray[np.float64]:
    if alignment == "grid_centre":
        # A whole voxel, so that images of one spacing are aligned without interpolation.
        grid = upright(scan.grid)
        return to_world(grid, (np.array(grid.shape) - 1) // 2)
    if alignment == "centre_of_mass":
        return to_world(scan.grid, ndimage.center_of_mass(scan.scaled))
    return np.zeros(3)


def _check_overlap(pair: Pair, files: PairFiles, must_overlap: bool) -> None:
    fixed, moving = pair.fixed.grid, pair.aligned_grid
    names = f"{files.fixed.image} and {files.moving.image}"
    if len(fixed.shape) == 2:
        normals = [np.cross(*(grid.affine[:3, :2] / grid.spacing).T) for grid in (fixed, moving)]
        if np.linalg.norm(np.cross(normals[0], normals[1])) > 0.01:
            raise InputError(f"{names} are slices in planes that are not parallel. Give them the same orientation.")
    matrix = moving.indices_in(fixed)
    half = np.array(moving.shape) / 2
    offset = matrix[:-1] @ [*(half - 0.5), 1] - (np.array(fixed.shape) - 1) / 2
    if must_overlap and (np.abs(offset) >= np.abs(matrix[:-1, :-1]) @ half + np.array(fixed.shape) / 2).any():
        raise InputError(
            f"{names} do not overlap where their headers put them. Set task.align=grid_centre or "
            "task.align=centre_of_mass."
        )
