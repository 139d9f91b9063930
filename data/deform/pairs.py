"""Pairs of images: listing them, reading them and their initial alignment."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from nibabel.affines import from_matvec
from numpy.typing import NDArray
from scipy import ndimage

from data.deform.grids import to_world, upright
from data.deform.image_files import read_ids, read_values
from data.deform.saved_transforms import read_transform
from data.deform.scans import Scan, ScanFiles, ScanReader
from data.deform.transforms import Transform
from data.formats.scans import Grid, Volume
from data.formats.tables import listed_path, read_table
from engines.errors import InputError

Alignment = Literal["header", "grid_centre", "centre_of_mass"]
SCAN_COLUMNS = ("fixed_labels", "moving_labels", "fixed_points", "moving_points", "fixed_mask", "moving_mask")
EXTRA_COLUMNS = ("extra_images", "extra_labels")  # each lists files, with `|` between them


@dataclass(frozen=True)
class PairFiles:
    fixed: ScanFiles
    moving: ScanFiles
    extra_images: tuple[Path, ...] = ()  # they lie with the moving image, on any grids, and are only warped
    extra_labels: tuple[Path, ...] = ()
    transform: Path | None = None  # a saved one, to apply in place of registering

    @property
    def roles(self) -> dict[str, Path]:
        """Every file, by its column."""
        files = {"transform": self.transform} if self.transform else {}
        for side, scan in (("fixed", self.fixed), ("moving", self.moving)):
            files |= {f"{side}_{role}".removesuffix("_image"): path for role, path in scan.roles.items()}
        for column in EXTRA_COLUMNS:
            files |= {f"{column}_{number}": path for number, path in enumerate(getattr(self, column), 1)}
        return files


@dataclass(frozen=True, eq=False)
class Pair:
    fixed: Scan
    moving: Scan
    # The alignment: in RAS millimetres, the fixed point p has the moving point linear @ p + shift.
    shift: NDArray[np.float64]
    linear: NDArray[np.float64] = field(default_factory=lambda: np.eye(3))
    extra_images: tuple[Volume, ...] = ()
    extra_labels: tuple[Volume, ...] = ()
    saved: Transform | None = None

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
    for line, cells in read_table(path, ("fixed", "moving"), (*SCAN_COLUMNS, *EXTRA_COLUMNS, "transform")):
        listed = ([name.strip() for name in cells.pop(column).split("|")] for column in EXTRA_COLUMNS)
        images, labels = (tuple(listed_path(path.parent, name) for name in names if name) for names in listed)
        files = {column: listed_path(path.parent, cell) for column, cell in cells.items() if cell}
        if missing := {"fixed", "moving"} - files.keys():
            raise InputError(f"{path}, line {line} names no {min(missing)} image. Fill it in or delete the row.")
        fixed, moving = [
            ScanFiles(
                files[role], files.get(f"{role}_labels"), files.get(f"{role}_points"), (), files.get(f"{role}_mask")
            )
            for role in ("fixed", "moving")
        ]
        pairs.append(PairFiles(fixed, moving, images, labels, files.get("transform")))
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
    pair = Pair(
        _with_points_as_in(fixed, moving, files),
        moving,
        _anchor(moving, alignment) - _anchor(fixed, alignment),
        extra_images=tuple(read_values(path, len(moving.grid.shape)) for path in files.extra_images),
        extra_labels=tuple(read_ids(path, moving.grid) for path in files.extra_labels),
        saved=read_transform(files.transform, fixed.grid, moving.grid) if files.transform else None,
    )
    _check_overlap(pair, files, must_overlap and not files.transform)
    for extra in (*pair.extra_images, *pair.extra_labels):
        if not _overlap(extra.grid, moving.grid):
            raise InputError(f"{extra.source} does not lie where {files.moving.image} does. Check both files' headers.")
    if pair.saved and not _overlap(
        fixed.grid, replace(pair, shift=pair.saved.shift, linear=pair.saved.linear).aligned_grid
    ):
        raise InputError(f"{files.transform} does not lead into {files.moving.image}. Check that they belong together.")
    return pair


def _with_points_as_in(fixed: Scan, moving: Scan, files: PairFiles) -> Scan:
    """Landmarks are matched by name where both lists have the same names, and otherwise by their order.

    Two of ImageJ's tables are matched by their row numbers. A point that the fixed image lacks becomes NaN.
    """
    if fixed.points is None or fixed.marks is None or moving.marks is None:
        return fixed
    places, names = {name: index for index, name in enumerate(fixed.marks.names)}, moving.marks.names
    shared, is_named = places.keys() & set(names), len(places) == len(fixed.points)
    both = (
        f"{files.fixed.points} has {len(fixed.points)} points and {files.moving.points} has {len(moving.marks.points)}"
    )
    if is_named and (places.keys() == set(names) or (shared and fixed.marks.is_numbered and moving.marks.is_numbered)):
        padded = np.vstack([fixed.points, np.full(fixed.points.shape[1], np.nan)])
        notes = [] if places.keys() == set(names) else [f"{both}. The {len(shared)} numbered alike are compared."]
        return replace(fixed, points=padded[[places.get(name, -1) for name in names]], notes=(*fixed.notes, *notes))
    if len(fixed.points) != len(moving.marks.points):
        raise InputError(f"{both}. List the same landmarks in the same order.")
    return fixed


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
    if must_overlap and not _overlap(fixed, moving):
        raise InputError(
            f"{names} do not overlap where their headers put them. Set task.align=grid_centre or "
            "task.align=centre_of_mass."
        )


def _overlap(first: Grid, second: Grid) -> bool:
    matrix, half = second.indices_in(first), np.array(second.shape) / 2
    offset = matrix[:-1] @ [*(half - 0.5), 1] - (np.array(first.shape) - 1) / 2
    return bool((np.abs(offset) < np.abs(matrix[:-1, :-1]) @ half + np.array(first.shape) / 2).all())
