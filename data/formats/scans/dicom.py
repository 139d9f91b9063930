"""A DICOM series as a volume. Slices are placed by their own positions, and decoded by SimpleITK's GDCM.

A tilted gantry or uneven spacing fits no grid that ITK and most viewers accept. Such a series is resampled onto an
even, rectangular grid that has the slices' own pixels and orientation, and holds all of them.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from data.formats.scans.dicom_series import SAME_PLACE_MM, series_at, without_copies
from data.formats.scans.grid import LPS_TO_RAS, checked_grid
from data.formats.scans.itk import open_header, read_voxels
from engines.errors import InputError

_ROUNDING = 0.2  # of a voxel: positions are decimal text, sometimes to a tenth of a millimetre
_WIDEST_GAP = 2.5  # times the usual one, or the slices' thickness: more than one slice is missing


class DicomSeries:
    def __init__(self, path: Path, ndim: int | None) -> None:
        self._headers = without_copies(series_at(path))
        first = self._headers[0]
        if unsupported := next((header for header in self._headers if header.unsupported), None):
            raise InputError(f"{unsupported.path} {unsupported.unsupported}. Convert the series with dcm2niix.")
        normal = np.cross(*first.steps)
        axes = np.column_stack([*first.steps, normal / np.linalg.norm(normal)])
        # Each slice's first pixel: in pixels within the plane, and in millimetres across it.
        places = np.linalg.solve(axes, np.concatenate([header.positions for header in self._headers]).T).T
        self._order = np.argsort(places[:, 2], kind="stable")
        places = places[self._order]
        shifts, heights = places[:, :2] - places[0, :2], places[:, 2] - places[0, 2]
        gaps = np.diff(heights)
        _require_whole_stack(gaps, max(header.thickness for header in self._headers), path)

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
        self.grid = replace(checked_grid(path, self._shape, LPS_TO_RAS @ affine, ndim), notes=tuple(notes))
        if is_uneven:
            self._levels = np.interp(np.arange(count) * spacing, heights, self._levels).round(4)
        self._shifts = shifts + margins[0]

    def values(self) -> NDArray[Any]:
        """(1, *grid.shape), in the modality's units, such as Hounsfield's."""
        slices: list[NDArray[Any]] = []
        for header in self._headers:
            frames = read_voxels(open_header(header.path, "GDCMImageIO"), header.path)
            if frames.shape != (len(header.positions), *header.size[::-1]):
                raise InputError(f"{header.path} holds other pixels than its header lists. Export the series again.")
            slices.extend(frames)
        slices = [slices[index] for index in self._order]
        stack = self._resampled(slices) if self.grid.notes else np.stack(slices)
        return stack.T.reshape(1, *self.grid.shape)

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


def _require_whole_stack(gaps: NDArray[np.float64], thickness: float, path: Path) -> None:
    if repeats := int((gaps < SAME_PLACE_MM).sum()):
        raise InputError(
            f"{path} has {len(gaps) + 1} images at only {len(gaps) + 1 - repeats} positions, as a time series or a "
            "diffusion scan has. Convert it with dcm2niix, and give one frame."
        )
    # A gap that its neighbour repeats is a change of spacing.
    neighbours = np.pad(gaps, 1)
    usual = np.maximum(np.maximum(neighbours[:-2], neighbours[2:]), thickness)
    if len(gaps) > 1 and (holes := gaps > _WIDEST_GAP * usual).any():
        index = int(holes.argmax())
        raise InputError(
            f"{path} lacks slices: after slice {index + 1} of {len(gaps) + 1} comes a gap of {gaps[index]:.3g} mm, "
            f"where {usual[index]:.3g} mm is usual. Copy or export the whole series."
        )
