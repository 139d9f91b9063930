"""One image with what belongs to it: labels, landmarks and intensities scaled for the network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from data.deform.grids import MIN_SIDE, to_world
from data.deform.tables import read_points
from data.input_errors import InputError
from data.nifti import Grid, Volume, read_grid, read_image, read_labels

MAX_VOXELS = 2**27  # 512³: a field takes 12 bytes per voxel, and registering holds about ten such arrays
PointUnits = Literal["voxels", "ras", "lps"]
RAS_TO_LPS = np.array([-1.0, -1.0, 1.0])


@dataclass(frozen=True)
class ScanFiles:
    image: Path
    labels: Path | None = None
    points: Path | None = None
    more_channels: tuple[Path, ...] = ()  # warped along with the image

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(path for path in (self.image, self.labels, self.points, *self.more_channels) if path)


@dataclass(frozen=True, eq=False)
class Scan:
    grid: Grid
    values: NDArray[np.float32]  # (channels, *shape), as stored
    scaled: NDArray[np.float32]  # (*shape): the first channel in 0..1
    labels: NDArray[np.int32] | None = None
    points: NDArray[np.float64] | None = None  # (N, D) voxel indices


@dataclass(frozen=True)
class ScanReader:
    dims: int
    intensity_range: tuple[float, ...] = ()  # empty: each image's 1st to 99th percentile
    point_units: PointUnits = "voxels"

    def read(self, files: ScanFiles) -> Scan:
        self._check_shape(files.image)
        image = read_image(files.image, self.dims)
        labels = None
        if files.labels:
            labels = _on_grid(read_labels(files.labels, self.dims), files.labels, files.image, image.grid)
        points = self._read_points(files.points, files.image, image.grid) if files.points else None
        others = [_on_grid(read_image(path, self.dims), path, files.image, image.grid) for path in files.more_channels]
        values = np.concatenate([image.array, *others]) if others else image.array
        return Scan(image.grid, values, self._scale(values[0], files.image), labels, points)

    def in_point_units(self, indices: NDArray[np.float64], grid: Grid) -> NDArray[np.float64]:
        """Voxel indices as a landmark file gives them."""
        if self.point_units == "voxels":
            return indices
        return (to_world(grid, indices) * (RAS_TO_LPS if self.point_units == "lps" else 1))[:, : self.dims]

    def _check_shape(self, path: Path) -> None:
        shape = read_grid(path, None).shape
        if len(shape) != self.dims:
            raise InputError(
                f"{path} is {len(shape)}D, but the model is {self.dims}D. Use one trained with {len(shape)} numbers in "
                "task.grid.shape."
            )
        if min(shape) < MIN_SIDE or np.prod(shape) > MAX_VOXELS:
            raise InputError(
                f"{path} has the shape {shape}. Resample it to at least {MIN_SIDE} voxels a side and at most "
                f"{MAX_VOXELS:,} in all."
            )

    def _scale(self, values: NDArray[np.float32], path: Path) -> NDArray[np.float32]:
        low, high = self.intensity_range or np.percentile(values, [1, 99])
        if low == high:  # a small object on an even background
            low, high = values.min(), values.max()
        scaled = np.clip((values - low) / ((high - low) or 1), 0, 1).astype(np.float32)
        if scaled.min() == scaled.max():
            within = f" within task.intensity_range {list(self.intensity_range)}" if self.intensity_range else ""
            raise InputError(f"{path} is blank{within}: there is nothing to align. Check the file.")
        return scaled

    def _read_points(self, path: Path, image: Path, grid: Grid) -> NDArray[np.float64]:
        dims, points = self.dims, read_points(path, self.dims)
        if self.point_units != "voxels":
            ras = points * (RAS_TO_LPS[:dims] if self.point_units == "lps" else 1)
            points = (ras - grid.affine[:dims, 3]) @ np.linalg.pinv(grid.affine[:dims, :dims]).T
        if not ((points >= -1) & (points <= grid.shape)).all(axis=1).any():
            raise InputError(
                f"No point of {path} lies inside {image} when read as {self.point_units}. Set task.point_units to "
                "voxels, ras or lps."
            )
        return points


def _on_grid(volume: Volume, path: Path, image: Path, grid: Grid) -> NDArray[Any]:
    if not volume.grid.matches(grid):
        raise InputError(
            f"{path} (shape {volume.grid.shape}) does not lie on the voxels of {image} (shape {grid.shape}). "
            "Resample it to the image, or give it the image's header."
        )
    return volume.array
