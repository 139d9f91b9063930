"""A dense transform between two grids: applying it, inverting it, and writing it for other tools."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data.deform.grids import convert_vectors, shifted
from data.deform.scans import RAS_TO_LPS
from data.input_errors import InputError
from data.nifti import Grid, write_volume
from models.warping import sample, sample_nearest, transform_coordinates, voxel_coordinates

INVERSION_TOLERANCE = 1e-3  # voxels
MAX_INVERSION_STEPS = 200


@dataclass(frozen=True, eq=False)
class Transform:
    """Takes the fixed voxel p to the world position of p + field(p), plus `shift`, where the moving image is read."""

    fixed: Grid
    moving: Grid
    shift: NDArray[np.float64]  # RAS millimetres
    field: Tensor  # (D, *fixed.shape) on the CPU, in fixed voxels

    def moving_indices(self) -> Tensor:
        """(D, *fixed.shape): where in the moving array each fixed voxel is read."""
        return transform_coordinates(self._matrix, voxel_coordinates(self.fixed.shape) + self.field)

    def warp_image(self, values: NDArray[np.float32], outside: float = 0.0) -> NDArray[np.float32]:
        """(C, *moving.shape) -> (C, *fixed.shape). As in ITK, an image extends half a voxel past its last centres."""
        indices = self.moving_indices()
        inside = torch.stack([(a >= -0.5) & (a < n - 0.5) for a, n in zip(indices, self.moving.shape, strict=True)])
        warped = sample(torch.from_numpy(values)[None], indices[None], "border")[0]
        return torch.where(inside.all(0), warped, outside).numpy()

    def warp_labels(self, labels: NDArray[Any]) -> NDArray[Any]:
        return sample_nearest(torch.from_numpy(labels)[None], self.moving_indices()[None])[0].numpy()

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
        field = convert_vectors(found - targets, self.fixed, self.moving)
        return Transform(self.moving, self.fixed, -self.shift, field), error

    def write_itk(self, path: Path) -> None:
        """LPS millimetres from each fixed point to its moving point, as ITK, ANTs and 3D Slicer read them."""
        dims = len(self.fixed.shape)
        if dims == 2 and np.abs(self.fixed.affine[2, :2] / self.fixed.spacing).max() > 1e-3:
            raise InputError(
                "ITK's 2D fields lie in the x-y plane, and this slice does not. Set task.output.field=learn2reg."
            )
        to_lps = np.eye(dims + 1)
        to_lps[:-1] = (RAS_TO_LPS[:, None] * np.c_[self.fixed.affine[:3, :dims], self.shift])[:dims]
        # Intent 1007. ITK takes the vectors of intent 1006, "displacement vector", to be RAS.
        write_volume(path, transform_coordinates(to_lps, self.field).numpy(), self.fixed, intent="vector")

    def write_learn2reg(self, path: Path) -> None:
        """(X, Y, Z, D): the moving index minus the fixed index."""
        write_volume(path, (self.moving_indices() - voxel_coordinates(self.fixed.shape)).numpy(), self.fixed)

    @property
    def _matrix(self) -> NDArray[np.float64]:
        return shifted(self.fixed, self.shift).indices_in(self.moving)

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


def _as_columns(points: NDArray[np.float64]) -> Tensor:
    """(N, D) -> (D, N, 1[, 1]), the layout of a grid of coordinates."""
    dims = points.shape[1]
    return torch.tensor(points.T, dtype=torch.float32).reshape(dims, -1, *[1] * (dims - 1))


def _as_rows(columns: Tensor) -> NDArray[np.float64]:
    return columns.flatten(1).T.double().numpy()
