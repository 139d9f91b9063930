"""One image with what belongs to it: labels, a mask, landmarks and intensities scaled for registration."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from nibabel.affines import apply_affine
from numpy.typing import NDArray

from data.deform.grids import MIN_SIDE, DisputedGrid, as_itk_has_it, largest_gap, to_world, upright
from data.deform.image_files import PictureGrid, is_picture, read_ids, read_picture, read_values
from data.deform.intensities import without_padding
from data.deform.landmarks import Landmarks, read_landmarks
from data.formats.scans import Grid, Volume, itk_grid, read_grid, read_image
from engines.errors import InputError
from models.warping import sample_nearest, transform_coordinates, voxel_coordinates

MAX_VOXELS = 2**27  # 512³: a field takes 12 bytes per voxel, and registering holds about ten such arrays
PointUnits = Literal["voxels", "ras", "lps"]
RAS_TO_LPS = np.array([-1.0, -1.0, 1.0])
STACK_RATIO = 4  # a stack's slices have at least this many times as many voxels a side as there are slices
LEAST_INSIDE = 0.95  # of the labelled voxels of another grid, below which they are remarked on


@dataclass(frozen=True)
class ScanFiles:
    image: Path
    labels: Path | None = None
    points: Path | None = None
    more_channels: tuple[Path, ...] = ()  # warped along with the image
    mask: Path | None = None

    @property
    def roles(self) -> dict[str, Path]:
        files = {"image": self.image, "labels": self.labels, "points": self.points, "mask": self.mask}
        channels = {f"channel_{number}": path for number, path in enumerate(self.more_channels, 1)}
        return {role: path for role, path in files.items() if path} | channels


@dataclass(frozen=True, eq=False)
class Scan:
    grid: Grid
    values: NDArray[np.float32]  # (channels, *shape), as stored
    scaled: NDArray[np.float32]  # (*shape): the first channel, or a picture's grey, in 0..1
    labels: NDArray[np.int32] | None = None  # (*shape)
    points: NDArray[np.float64] | None = None  # (N, D) voxel indices
    mask: NDArray[np.bool_] | None = None  # (*shape): the voxels that registration may look at
    stored_labels: Volume | None = None  # on their own grid, so that a warp resamples them only once
    marks: Landmarks | None = None  # `points` as their file has them
    notes: tuple[str, ...] = ()  # for the caller to pass on as warnings


@dataclass(frozen=True)
class ScanReader:
    dims: int | None  # None takes 2D and 3D images as they come
    intensity_range: tuple[float, ...] = ()  # empty: each image's `percentiles`
    point_units: PointUnits = "voxels"  # of files that do not state theirs
    asks_itk: bool = True  # where it puts each image; only transforms and Slicer's landmarks depend on that
    percentiles: tuple[float, ...] = (1, 99)
    takes_stacks: bool = False  # with `dims` 2, also volumes of a few slices along their third axis

    def read(self, files: ScanFiles) -> Scan:
        if is_picture(files.image):
            image = read_picture(files.image)
            dims = self._checked_dims(image.grid.shape, files.image)
        else:
            dims = self._checked_dims(read_grid(files.image, None).shape, files.image)
            image = read_image(files.image, dims)
        notes = list(image.grid.notes)
        grid = self.placed(image.grid, files.image, notes)
        stored = read_ids(files.labels, grid) if files.labels else None
        labels = _carried(stored, files.labels, files.image, grid, notes) if stored and files.labels else None
        mask = None
        if files.mask:
            mask = _carried(read_ids(files.mask, grid), files.mask, files.image, grid, notes) > 0
            if not mask.any():
                raise InputError(f"{files.mask} is empty. A mask is nonzero where {files.image} is to be compared.")
        marks = read_landmarks(files.points, dims) if files.points else None
        points = self._as_indices(marks, files, grid) if marks else None
        others = [_on_grid(read_values(path, dims), path, files.image, grid) for path in files.more_channels]
        values = np.concatenate([image.array, *others]) if others else image.array
        scaled = self._scale(image.array.mean(0) if isinstance(grid, PictureGrid) else values[0], files.image)
        return Scan(grid, values, scaled, labels, points, mask, stored, marks, tuple(notes))

    def placed(self, grid: Grid, path: Path, notes: list[str]) -> Grid:
        """`grid`, with ITK's placing of the file where that differs."""
        return _with_itk_placing(grid, path, notes) if self.asks_itk and not isinstance(grid, PictureGrid) else grid

    def in_point_units(self, indices: NDArray[np.float64], grid: Grid) -> NDArray[np.float64]:
        """Voxel indices as a landmark file gives them."""
        if self.point_units == "voxels":
            return indices
        return (to_world(grid, indices) * (RAS_TO_LPS if self.point_units == "lps" else 1))[:, : len(grid.shape)]

    def _checked_dims(self, shape: tuple[int, ...], path: Path) -> int:
        is_stack = self.takes_stacks and len(shape) == 3 and STACK_RATIO * shape[2] <= min(shape[:2])
        if self.dims not in (None, len(shape)) and not is_stack:
            raise InputError(
                f"{path} is {len(shape)}D, but the model is {self.dims}D. Use one trained with {len(shape)} numbers in "
                "task.grid.shape, or --config deform/pair."
            )
        if min(shape) < MIN_SIDE or np.prod(shape) > MAX_VOXELS:
            raise InputError(
                f"{path} has the shape {shape}. Resample it to at least {MIN_SIDE} voxels a side and at most "
                f"{MAX_VOXELS:,} in all."
            )
        return len(shape)

    def _scale(self, values: NDArray[np.float32], path: Path) -> NDArray[np.float32]:
        values = values if self.dims else without_padding(values)  # a network sees what it was trained on
        low, high = self.intensity_range or np.percentile(values, self.percentiles)
        if low == high:  # a small object on an even background
            low, high = values.min(), values.max()
        scaled = np.clip((values - low) / ((high - low) or 1), 0, 1).astype(np.float32)
        if scaled.min() == scaled.max():
            within = f" within task.intensity_range {list(self.intensity_range)}" if self.intensity_range else ""
            raise InputError(f"{path} is blank{within}: there is nothing to align. Check the file.")
        return scaled

    def _as_indices(self, marks: Landmarks, files: ScanFiles, grid: Grid) -> NDArray[np.float64]:
        dims, points, units = len(grid.shape), marks.points, marks.frame or self.point_units
        if isinstance(grid, PictureGrid) and grid.is_turned:
            raise InputError(
                f"{files.image} is turned by its EXIF orientation, which some programs ignore, so {files.points} may "
                "mean either way up. Save the picture upright, and place the points on that."
            )
        if units != "voxels":
            given = points.shape[1]
            affine = (as_itk_has_it(grid) if marks.frame else grid).affine  # Slicer reads images through ITK
            ras = points * (RAS_TO_LPS[:given] if units == "lps" else 1)
            points = ((ras - affine[:given, 3]) @ np.linalg.pinv(affine[:given, :given]).T)[:, :dims]
        if not ((points >= -1) & (points <= grid.shape)).all(axis=1).any():
            advice = "Check that they belong together" if marks.frame else "Set task.point_units to voxels, ras or lps"
            raise InputError(f"No point of {files.points} lies inside {files.image} when read as {units}. {advice}.")
        return points


def _with_itk_placing(grid: Grid, path: Path, notes: list[str]) -> Grid:
    theirs = itk_grid(path, len(grid.shape))
    if theirs.shape != grid.shape or (gap := largest_gap(grid, theirs)) < 0.01 * grid.spacing.min():
        return grid
    notes.append(
        f"ITK puts {path} up to {gap:.3g} mm from where its sform does, as happens when sform and qform differ, are "
        "unset or hold a shear. The transforms are written for ITK's placing, so give labels the image's header before "
        "applying them there."
    )
    return DisputedGrid(**vars(grid), itk_affine=theirs.affine)


def _carried(labels: Volume, path: Path, image: Path, grid: Grid, notes: list[str]) -> NDArray[np.int32]:
    """Labels on `grid`. Where they have as many voxels as it but lie elsewhere, the header is wrong, not different."""
    source = labels.grid
    notes += source.notes
    if source.matches(grid) or (source.shape == grid.shape and not upright(source).matches(upright(grid))):
        return _on_grid(labels, path, image, grid)
    indices = transform_coordinates(grid.indices_in(source), voxel_coordinates(grid.shape))
    carried = sample_nearest(torch.from_numpy(labels.array)[None], indices[None])[0].numpy()
    if len(labelled := np.argwhere(labels.array)):
        places = apply_affine(source.indices_in(grid), labelled)
        inside = ((places > -1) & (places < grid.shape)).all(axis=1).mean()
        if not carried.any():
            raise InputError(f"Nothing that {path} marks lies on the voxels of {image}. Check both files' headers.")
        if inside < LEAST_INSIDE:
            notes.append(f"{1 - inside:.0%} of what {path} marks lies outside {image}. Check both files' headers.")
    return carried


def _on_grid(volume: Volume, path: Path, image: Path, grid: Grid) -> NDArray[Any]:
    if not volume.grid.matches(grid):
        raise InputError(
            f"{path} (shape {volume.grid.shape}) does not lie on the voxels of {image} (shape {grid.shape}). "
            "Resample it to the image, or give it the image's header."
        )
    return volume.array
