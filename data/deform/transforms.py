"""A dense transform between two grids: applying it, inverting it, and writing it for other tools."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nibabel.affines import from_matvec
from numpy.typing import NDArray
from torch import Tensor

from data.deform.grids import as_itk_has_it, convert_vectors
from data.formats.scans import Grid, Volume, write_volume
from data.formats.scans.grid import LPS_TO_RAS
from engines.errors import InputError
from models.warping import sample, sample_nearest, transform_coordinates, voxel_coordinates

INVERSION_TOLERANCE = 1e-3  # voxels
MAX_INVERSION_STEPS = 200


@dataclass(frozen=True, eq=False)
class Transform:
    """The fixed voxel p reads the moving image at `linear` @ x + `shift`, with x the world position of p + field(p)."""

    fixed: Grid
    moving: Grid
    shift: NDArray[np.float64]  # RAS millimetres
    field: Tensor  # (D, *fixed.shape) on the CPU, in fixed voxels
    linear: NDArray[np.float64] = dataclasses.field(default_factory=lambda: np.eye(3))

    @property
    def scale(self) -> float:
        """The moving image's volume for a unit of the fixed image's, by the affine part alone."""
        return float(np.linalg.det(self.linear))

    def moving_indices(self) -> Tensor:
        """(D, *fixed.shape): where in the moving array each fixed voxel is read."""
        return transform_coordinates(self._matrix, voxel_coordinates(self.fixed.shape) + self.field)

    def warp_image(self, values: NDArray[np.float32], outside: Sequence[float] | None = (0.0,)) -> NDArray[np.float32]:
        """(C, *moving.shape) -> (C, *fixed.shape). As in ITK, an image extends half a voxel past its last centres.

        `outside` is the value beyond that, for all channels or for each. With None, the faces are extended.
        """
        indices = self.moving_indices()
        warped = sample(torch.from_numpy(values)[None], indices[None], "border")[0]
        if outside is None:
            return warped.numpy()
        inside = reduce(and_, ((a >= -0.5) & (a < n - 0.5) for a, n in zip(indices, self.moving.shape, strict=True)))
        return torch.where(inside, warped, warped.new_tensor(outside).view(-1, *[1] * len(indices))).numpy()

    def warp_labels(self, labels: NDArray[Any]) -> NDArray[Any]:
        return sample_nearest(torch.from_numpy(labels)[None], self.moving_indices()[None])[0].numpy()

    def warp_stored(self, labels: Volume) -> NDArray[Any]:
        """Labels that lie with the moving image, straight from the grid that their file has."""
        source = self.moving if labels.grid.matches(self.moving) else labels.grid
        return dataclasses.replace(self, moving=source).warp_labels(labels.array)

    def points_to_moving(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """(N, D) fixed indices -> moving indices."""
        columns = _as_columns(points)
        return _as_rows(transform_coordinates(self._matrix, columns + self._field_at(columns)))

    def points_to_fixed(self, points: NDArray[np.float64]) -> tuple[NDArray[np.float64], float]:
        """(N, D) moving indices -> fixed indices, and the largest error left, in fixed voxels."""
        found, error = self._solve(transform_coordinates(np.linalg.inv(self._matrix), _as_columns(points)))
        return _as_rows(found), error

    def inverse(self) -> tuple["Transform", float]:
        """The transform that warps the fixed image onto the moving grid, and its largest error in fixed voxels."""
        targets = transform_coordinates(np.linalg.inv(self._matrix), voxel_coordinates(self.moving.shape))
        found, error = self._solve(targets)
        field, back = convert_vectors(found - targets, self._placed, self.moving), np.linalg.inv(self.linear)
        return Transform(self.moving, self.fixed, -back @ self.shift, field, back.astype(np.float64)), error

    @property
    def suits_itk(self) -> bool:
        """ITK's 2D transforms lie in the x-y plane."""
        grid = self.fixed
        return len(grid.shape) == 3 or bool(np.abs(grid.affine[2, :2] / grid.spacing).max() <= 1e-3)

    def write_itk(self, path: Path) -> None:
        """LPS millimetres from each fixed point to its moving point, as ITK, ANTs and 3D Slicer read them."""
        if not self.suits_itk:
            raise InputError(
                "ITK's 2D fields lie in the x-y plane, and this slice does not. Set "
                "task.inference.output.field=learn2reg."
            )
        fixed, moving = itk_placing(self.fixed), itk_placing(self.moving) @ self._matrix
        vectors = transform_coordinates(moving - fixed, voxel_coordinates(self.fixed.shape))
        moving[:-1, -1] = 0
        vectors += transform_coordinates(moving, self.field)
        # Intent 1007. ITK takes the vectors of intent 1006, "displacement vector", to be RAS.
        write_volume(path, vectors.numpy(), self.fixed, intent="vector")

    def write_itk_affine(self, path: Path) -> None:
        """The affine part alone, from fixed to moving LPS millimetres, in the format of the ending (`.tfm`, `.mat`)."""
        import SimpleITK

        matrix = itk_placing(self.moving) @ self._matrix @ np.linalg.inv(itk_placing(self.fixed))
        affine = SimpleITK.AffineTransform(matrix[:-1, :-1].ravel().tolist(), matrix[:-1, -1].tolist())
        SimpleITK.WriteTransform(affine, str(path))

    def write_learn2reg(self, path: Path) -> None:
        """(X, Y, Z, D): the moving index minus the fixed index."""
        write_volume(path, (self.moving_indices() - voxel_coordinates(self.fixed.shape)).numpy(), self.fixed)

    @property
    def _matrix(self) -> NDArray[np.float64]:
        return self._placed.indices_in(self.moving)

    @property
    def _placed(self) -> Grid:
        """The fixed grid, moved onto the moving image."""
        return Grid(self.fixed.shape, from_matvec(self.linear, self.shift) @ self.fixed.affine)

    def _field_at(self, indices: Tensor) -> Tensor:
        return sample(self.field[None], indices[None], "border")[0]

    def _solve(self, targets: Tensor) -> tuple[Tensor, float]:
        """The p with p + field(p) = targets. Half steps converge where the field stretches by less than 4."""
        found = targets.clone()
        for _ in range(MAX_INVERSION_STEPS):
            residual = found + self._field_at(found) - targets
            if (error := float(residual.abs().max())) < INVERSION_TOLERANCE:
                break
            found -= residual / 2
        return found, error


def itk_placing(grid: Grid) -> NDArray[np.float64]:
    """(D+1, D+1): from an index to the LPS millimetres at which ITK has it."""
    axes = [*range(len(grid.shape)), 3]
    return (LPS_TO_RAS @ as_itk_has_it(grid).affine)[np.ix_(axes, axes)]


def _as_columns(points: NDArray[np.float64]) -> Tensor:
    """(N, D) -> (D, N, 1[, 1]), the layout of a grid of coordinates."""
    dims = points.shape[1]
    return torch.tensor(points.T, dtype=torch.float32).reshape(dims, -1, *[1] * (dims - 1))


def _as_rows(columns: Tensor) -> NDArray[np.float64]:
    return columns.flatten(1).T.double().numpy()
