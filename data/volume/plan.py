"""The one pipeline from a scan to the network's grid, stored in the checkpoint and used in training and inference.

Tensors are (z, y, x), with x pointing left, y posterior and z superior; so are the sizes here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from data.input_errors import InputError
from data.nifti import Grid, Reorientation, Volume, read_image
from data.volume.intensity import Normalisation, Standardisation, otsu_threshold, remove_shading
from models.warping import resample

Placement = Literal["sliding_window", "align_top", "centre", "image"]
Box = tuple[slice, ...]

TENSOR_AXES = "SPL"
MAX_MODEL_VOXELS = 2**29
_OPPOSITE = dict(zip("LRAPSI", "RLPAIS", strict=True))


@dataclass(frozen=True)
class Plan:
    channels: list[Normalisation]
    spacing: list[float]  # millimetres
    patch: list[int]  # what the network sees at once
    placement: Placement
    field_of_view: list[int]  # the model grid's shape; `sliding_window` covers each scan instead
    label_ids: list[int]  # of each class, rising from 0; empty for continuous targets
    class_names: list[str]
    target_scales: list[float]  # what each channel of a continuous target is divided by
    shading_mm: float = 0.0  # the scale on which shading is evened out; 0 for not at all
    axes: str = TENSOR_AXES  # where the tensor's axes point

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Plan":
        return cls(**{**values, "channels": [Normalisation(**channel) for channel in values["channels"]]})

    @property
    def outputs(self) -> int:
        return len(self.label_ids or self.target_scales)


@dataclass(frozen=True)
class Placed:
    """A scan on the model grid."""

    image: Tensor  # (channels, *grid.shape), in 0..1
    standardise: Standardisation
    grid: Grid
    axes: str
    origin: NDArray[np.float64]  # model index i lies at origin + step * i in the scan, turned to `axes`
    step: NDArray[np.float64]


def read_scan(paths: Sequence[Path], channels: int | None = None) -> Volume:
    """One file, or one per channel. Later files are resampled to the first's grid if they lie on another."""
    first, *others = (read_image(path) for path in paths)
    arrays = [first.array, *(on_grid(other, first.grid) for other in others)]
    scan = Volume(np.concatenate(arrays) if others else first.array, first.grid)
    if channels is not None and len(scan.array) != channels:
        raise InputError(
            f"{paths[0]} has {len(scan.array)} channels or frames, but the model takes {channels}. Give one 4D file "
            "with a frame per channel, or files named case_0000, case_0001 ...; of a time series, give one frame."
        )
    if scan.array.min() == scan.array.max():
        raise InputError(f"{paths[0]} is blank: every voxel is {scan.array.flat[0]:g}. Export it again.")
    return scan


def on_grid(image: Volume, grid: Grid) -> NDArray[np.float32]:
    if image.grid.matches(grid):
        return image.array
    return resample(torch.from_numpy(image.array), grid.indices_in(image.grid), grid.shape).numpy()


def place(scan: Volume, plan: Plan) -> Placed:
    """Turn, normalise and resample. Obliquity is kept, so the resampling only scales and shifts each axis."""
    turn = Reorientation(scan.grid, plan.axes)
    turned = turn.apply(scan.array)
    unit = np.stack([rule.to_unit_range(channel) for rule, channel in zip(plan.channels, turned, strict=True)])
    box = bounding_box(unit.max(0) > 0) if plan.placement == "sliding_window" else _subject_box(unit[0])
    origin, step, shape = _lay_out(box, turn.grid.spacing, plan)
    if np.prod(shape, dtype=np.float64) > MAX_MODEL_VOXELS:
        raise InputError(
            f"At the model's spacing of {plan.spacing[::-1]} mm the scan would have {shape[::-1]} voxels; the limit is "
            f"{MAX_MODEL_VOXELS:,}. Check its voxel size ({scan.grid.spacing.round(3).tolist()} mm), or crop it."
        )
    standardise = Standardisation.of(plan.channels, unit[:, *box])
    positions = [start + stride * np.arange(side) for start, stride, side in zip(origin, step, shape, strict=True)]
    to_scan = np.block([[np.diag(step), origin[:, None]], [np.zeros(3), 1]])
    grid = Grid(tuple(shape), turn.grid.affine @ to_scan)
    image = interpolate_axes(torch.from_numpy(unit), positions).contiguous()
    if plan.shading_mm:
        image = torch.stack([remove_shading(channel, plan.shading_mm / np.array(plan.spacing)) for channel in image])
    return Placed(image, standardise, grid, plan.axes, origin, step)


def interpolate_axes(volume: Tensor, positions: Sequence[NDArray[np.float64]]) -> Tensor:
    """Trilinear samples of (C, Z, Y, X) at the product of three position lists; 0 beyond the outer voxels' faces.

    The result may be a view of `volume`.
    """
    # Cropped first, because index_select copies the whole of a channels-last tensor, however little it is asked for.
    box = read_by(positions, volume.shape[1:])
    volume, positions = volume[:, *box], [p - part.start for p, part in zip(positions, box, strict=True)]
    for axis, position in sorted(enumerate(positions, 1), key=lambda item: len(item[1]) / volume.shape[item[0]]):
        side = volume.shape[axis]
        if np.array_equal(position, np.arange(side)):
            continue
        along_axis = [-1 if other == axis else 1 for other in range(4)]
        wanted = torch.from_numpy(position).to(volume.device)
        inside = wanted.clamp(0, side - 1)
        below = volume.index_select(axis, inside.long())
        if inside.frac().any():
            below.lerp_(volume.index_select(axis, inside.ceil().long()), inside.frac().float().view(along_axis))
        volume = below.mul_(((wanted - inside).abs() <= 0.5).view(along_axis))
    return volume


def read_by(positions: Sequence[NDArray[np.float64]], shape: Sequence[int]) -> Box:
    """The voxels that interpolating at these positions reads."""
    ends = [np.clip([p.min(), p.max()], 0, side - 1) for p, side in zip(positions, shape, strict=True)]
    return tuple(slice(math.floor(low), math.ceil(high) + 1) for low, high in ends)


def bounding_box(mask: NDArray[np.bool_]) -> Box:
    """Of the whole array, when the mask is empty."""
    boxes = ndimage.find_objects(mask.view(np.uint8))
    return boxes[0] if boxes else tuple(slice(0, side) for side in mask.shape)


def axes_after(orientation: str) -> str:
    """The tensor's axes after UNet Studio's `orientation` steps, such as `flip_x+swap_yz`."""
    codes = dict(zip("zyx", TENSOR_AXES, strict=True))
    for step in filter(None, orientation.replace(" ", "").split("+")):
        if step in ("flip_x", "flip_y", "flip_z", "flip_xy"):
            codes |= {axis: _OPPOSITE[codes[axis]] for axis in step[5:]}
        elif step in ("swap_xy", "swap_xz", "swap_yz"):
            codes[step[5]], codes[step[6]] = codes[step[6]], codes[step[5]]
        else:
            raise InputError(f"The orientation step '{step}' is unknown. Use flip_x|y|z|xy and swap_xy|xz|yz.")
    return "".join(codes.values())


def _subject_box(unit: NDArray[np.float32]) -> Box:
    """Around the subject, leaving out noise, specks and thin ghosts."""
    mask = unit > otsu_threshold(unit) / 2
    cleaned = ndimage.binary_opening(mask)
    return bounding_box(cleaned if cleaned.any() else mask)


def _lay_out(
    box: Box, scan_spacing: NDArray[np.float64], plan: Plan
) -> tuple[NDArray[np.float64], NDArray[np.float64], list[int]]:
    start, size = np.array([[side.start, side.stop - side.start] for side in box]).T
    spacing = np.array(plan.spacing)
    shape = np.array(plan.field_of_view)
    if plan.placement == "image":
        fitting = size * scan_spacing / shape
        spacing = np.full(3, (fitting[0] + fitting[2]) / 2)
    # Rounded, so that the float32 noise of a header does not turn a copy into an interpolation.
    step = np.maximum((spacing / scan_spacing).round(4), 1e-4)
    covered = np.ceil(size / step - 1e-6).astype(int)
    if plan.placement == "sliding_window":
        shape = np.maximum(covered, plan.patch)
    margin = (shape - covered) // 2
    if plan.placement == "align_top":
        axis = next(axis for axis, code in enumerate(plan.axes) if code in "SI")
        margin[axis] = shape[axis] - covered[axis] if plan.axes[axis] == "S" else 0
    return start - 0.5 + step * (0.5 - margin), step, shape.tolist()
