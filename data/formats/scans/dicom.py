"""A DICOM series as a volume. Slices are placed by their own positions.

A tilted gantry or uneven spacing fits no grid that ITK and most viewers accept. Such a series is resampled onto an
even, rectangular grid that has the slices' own pixels and orientation, and holds all of them.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from data.formats.scans.dicom_files import SAME_PLACE_MM, Header, read_slices
from data.formats.scans.dicom_series import series_at, without_copies
from data.formats.scans.grid import LPS_TO_RAS, checked_grid
from engines.errors import InputError

_ROUNDING = 0.2  # of a voxel: positions are decimal text, sometimes to a tenth of a millimetre
_WIDEST_GAP = 2.5  # times the usual one, or the slices' thickness: more than one slice is missing


class DicomSeries:
    """`positions` are those of its slices, in LPS millimetres and in order along their normal."""

    def __init__(self, path: Path, ndim: int | None) -> None:
        self.headers = without_copies(series_at(path))
        first = self.headers[0]
        if unsupported := next((header for header in self.headers if header.unsupported), None):
            raise InputError(f"{unsupported.path} {unsupported.unsupported}. Convert the series with dcm2niix.")
        normal = np.cross(*first.steps)
        axes = np.column_stack([*first.steps, normal / np.linalg.norm(normal)])
        positions = np.concatenate([header.positions for header in self.headers])
        # Each slice's first pixel: in pixels within the plane, and in millimetres across it.
        places = np.linalg.solve(axes, positions.T).T
        self._order = _frames_by_volume(places[:, 2], self.headers, path)
        places, self.positions = places[self._order[0]], positions[self._order[0]]
        shifts, heights = places[:, :2] - places[0, :2], places[:, 2] - places[0, 2]
        gaps = np.diff(heights)
        _require_whole_stack(gaps, max(header.thickness for header in self.headers), path)

        notes, count, margins = [], len(places), np.zeros((2, 2), int)
        spacing = heights[-1] / (count - 1) if count > 1 else first.thickness or 1.0
        self._levels = np.arange(count, dtype=np.float64)  # of the grid's slices, among the series'
        if is_uneven := np.abs(heights / spacing - self._levels).max() > _ROUNDING:
            count = round(heights[-1] / np.percentile(gaps, 25)) + 1
            spacing = heights[-1] / (count - 1)
            notes.append(
                f"{path} has uneven spacing: its slices are {gaps.min():.3g} to {gaps.max():.3g} mm apart, or one is "
                f"missing. It was resampled to {spacing:.3g} mm."
            )
        if np.abs(shifts).max() > _ROUNDING:
            margins = np.ceil(np.array([-shifts.min(0), shifts.max(0)]) - _ROUNDING).astype(int)
            tilt = np.degrees(np.arctan2(np.linalg.norm(shifts[-1] @ first.steps), heights[-1]))
            notes.append(f"{path} has a gantry tilt of {tilt:.1f}°. It was resampled to a rectangular grid.")
        else:
            shifts[:] = 0
        affine = np.eye(4)
        affine[:3] = np.column_stack([axes * [1, 1, spacing], axes @ (places[0] - [*margins[0], 0])])
        self._shape = (*(first.size + margins.sum(0)), count)
        grid = checked_grid(path, (*self._shape, len(self._order)), LPS_TO_RAS @ affine, ndim)
        self.grid = replace(grid, notes=tuple(notes), series=path)
        if is_uneven:
            self._levels = np.interp(np.arange(count) * spacing, heights, self._levels).round(4)
        self._shifts = shifts + margins[0]

    def values(self) -> NDArray[np.float32]:
        """(volumes, *grid.shape), in the modality's units, such as Hounsfield's."""
        frames = [frame for header in self.headers for frame in read_slices(header)]
        volumes = [[frames[index] for index in order] for order in self._order]
        stacks = np.array([self._resampled(slices) for slices in volumes] if self.grid.notes else volumes)
        return stacks.transpose(0, 3, 2, 1).reshape(-1, *self.grid.shape)

    def labels_on_grid(self, slices: NDArray[Any]) -> NDArray[Any]:
        """From ids on the series' own (slices, rows, columns)."""
        laid = np.zeros(self._shape[::-1], slices.dtype)
        for plane, index in zip(laid, np.rint(self._levels).astype(int), strict=True):
            plane[self._window(index)] = slices[index]
        return laid.T.reshape(self.grid.shape)

    def labels_on_slices(self, ids: NDArray[Any]) -> NDArray[Any]:
        """The other way."""
        planes, count = ids.reshape(self._shape).T, len(self.positions)
        nearest = np.rint(np.interp(np.arange(count), self._levels, np.arange(len(planes)))).astype(int)
        return np.stack([planes[nearest[index]][self._window(index)] for index in range(count)])

    def _window(self, index: int) -> tuple[slice, ...]:
        """The rows and columns of the grid that a slice covers, to the nearest pixel."""
        starts = np.rint(self._shifts[index]).astype(int)
        return tuple(slice(start, start + side) for start, side in zip(starts, self.headers[0].size, strict=True))[::-1]

    def _resampled(self, slices: list[NDArray[Any]]) -> NDArray[np.float32]:
        outside = float(min(image.min() for image in slices))
        stack = np.zeros(self._shape[::-1], np.float32)
        for index, (image, shift) in enumerate(zip(slices, self._shifts, strict=True)):
            if self._shifts.any():
                image = ndimage.affine_transform(
                    image, np.ones(2), -shift[::-1], stack.shape[1:], np.float32, 1, "grid-constant", outside
                )
            weights = 1 - np.abs(self._levels - index)
            for level in np.flatnonzero(weights > 0):
                stack[level] += np.float32(weights[level]) * image
        return stack


def _frames_by_volume(heights: NDArray[np.float64], headers: list[Header], path: Path) -> NDArray[np.intp]:
    """(volumes, slices). One enhanced file may hold several volumes, such as a magnitude and a field map."""
    order = np.argsort(heights, kind="stable")
    places = [np.sort(place) for place in np.split(order, 1 + np.flatnonzero(np.diff(heights[order]) >= SAME_PLACE_MM))]
    counts = {len(place) for place in places}
    if counts == {1} or len(counts) == len(headers) == 1:
        return np.array(places).T
    if min(counts) > 1:
        raise InputError(
            f"{path} has {len(heights)} images at only {len(places)} positions, as a time series or a diffusion scan "
            "has. Convert it with dcm2niix, and give one frame."
        )
    names = [header.path.name for header in headers for _ in header.frames]
    rivals = " and ".join(dict.fromkeys(names[index] for index in max(places, key=len)))
    raise InputError(f"{path} has different images at one position, in {rivals}. Remove all but one of them.")


def _require_whole_stack(gaps: NDArray[np.float64], thickness: float, path: Path) -> None:
    # A gap that its neighbour repeats is a change of spacing.
    neighbours = np.pad(gaps, 1)
    usual = np.maximum(np.maximum(neighbours[:-2], neighbours[2:]), thickness)
    if len(gaps) > 1 and (holes := gaps > _WIDEST_GAP * usual).any():
        index = int(holes.argmax())
        raise InputError(
            f"{path} lacks slices: after slice {index + 1} of {len(gaps) + 1} comes a gap of {gaps[index]:.3g} mm, "
            f"where {usual[index]:.3g} mm is usual. Copy or export the whole series."
        )
