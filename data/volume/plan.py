"""The one pipeline from a scan to the network's grid, stored in the checkpoint and used in training and inference.

Tensors are (z, y, x), with x pointing left, y posterior and z superior; so are the sizes here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from data.formats.scans import Grid, Reorientation, Volume, channel_number, read_image
from data.volume.intensity import Normalisation, Standardisation, otsu_threshold, remove_shading, spike_limits
from data.volume.resampling import Box, bounding_box, covered_by, interpolate_axes, obliquity, on_grid, upright_grid
from engines.errors import InputError, warn
from models.warping import resample

Placement = Literal["sliding_window", "align_top", "centre", "image"]

TENSOR_AXES = "SPL"
MAX_MODEL_VOXELS = 2**29
_FLAT = 1 / 8  # of a scan's longest side: a turn out of so thin a slab would show mostly nothing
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
    clip_spikes: bool = True
    straighten_above: float | None = 15.0  # degrees of obliquity; unset: every scan keeps its own axes
    trained_obliquity: float = 0.0  # degrees: the training scans' median
    regions: list[list[int]] = field(default_factory=list)  # nnU-Net's: sets of ids that are learnt and scored as one
    region_names: list[str] = field(default_factory=list)
    region_order: list[int] = field(default_factory=list)  # the id that each region is painted with, in turn
    ignore_id: int | None = None
    segment_ids: dict[str, int] = field(default_factory=dict)  # by lower-case name, for files that name their segments

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Plan":
        return cls(**{**values, "channels": [Normalisation(**channel) for channel in values["channels"]]})

    @property
    def outputs(self) -> int:
        return len(self.label_ids or self.target_scales)

    @property
    def structures(self) -> dict[str, list[int]]:
        """The class indices of what is scored and measured: the regions, or else the foreground classes."""
        regions = zip(self.region_names, self.regions, strict=True)
        by_region = {name: [self.label_ids.index(label) for label in ids] for name, ids in regions}
        return by_region or {name: [index] for index, name in enumerate(self.class_names) if index}


@dataclass(frozen=True)
class Placed:
    """A scan on the model grid."""

    image: Tensor  # (channels, *grid.shape), in 0..1
    standardise: Standardisation
    grid: Grid
    axes: str
    origin: NDArray[np.float64]  # model index i lies at origin + step * i in the scan, turned to `axes`
    step: NDArray[np.float64]
    is_straightened: bool = False  # then only `grid` says where it lies
    flat_axes: Sequence[int] = ()  # along which the scan is a single slice, or a thin slab


def read_scan(paths: Sequence[Path], channels: int | None = None) -> Volume:
    """One file, or one per channel. Later files are resampled to the first's grid if they lie on another."""
    numbers = [channel_number(path) for path in paths]
    if len(paths) > 1 and None not in numbers and numbers != list(range(len(paths))):
        raise InputError(
            f"{paths[0]} has the channels {numbers}. Restore the missing one, or number them from 0000 on."
        )
    first, *others = (read_image(path, order="K") for path in paths)
    arrays = [first.array, *(on_grid(other, first.grid) for other in others)]
    scan = Volume(np.concatenate(arrays) if others else first.array, first.grid, source=first.source)
    if channels is not None and len(scan.array) != channels:
        raise InputError(
            f"{paths[0]} has {len(scan.array)} channels or frames, but the model takes {channels}. Give one 4D file "
            "with a frame per channel, or files named case_0000, case_0001 ...; of a time series, give one frame."
        )
    if scan.array.min() == scan.array.max():
        raise InputError(f"{paths[0]} is blank: every voxel is {scan.array.flat[0]:g}. Export it again.")
    return scan


def place(scan: Volume, plan: Plan) -> Placed:
    """Turn, normalise and resample. A slight obliquity is kept, so the resampling only scales and shifts each axis."""
    turn = Reorientation(scan.grid, plan.axes)
    unit, grid, inside = turn.apply(scan.array), turn.grid, None
    ranges = []
    for rule, channel in zip(plan.channels, unit, strict=True):
        if rule.is_relative and plan.clip_spikes:
            _clip_spikes(channel, scan.source)
        ranges.append((float(channel.min()), float(channel.max())))
        channel[...] = rule.to_unit_range(channel)
    extent = grid.shape * grid.spacing
    flat_axes = [axis for axis in range(3) if grid.shape[axis] == 1 or extent[axis] < _FLAT * extent.max()]
    if not flat_axes and plan.straighten_above is not None and obliquity(scan.grid) > plan.straighten_above:
        grid = upright_grid(turn.grid, plan.axes, plan.spacing)
        _require_room(grid.shape, scan, plan)
        inside = np.broadcast_to(covered_by(turn.grid, grid), grid.shape)
        unit = resample(torch.from_numpy(unit), grid.indices_in(turn.grid), grid.shape, "border").numpy() * inside

    box = bounding_box(np.asarray(unit.any(0))) if plan.placement == "sliding_window" else _subject_box(unit[0])
    origin, step, shape = _lay_out(box, grid.spacing, plan)
    _require_room(shape, scan, plan)
    seen = unit[:, *box] if inside is None else unit[:, *box][:, inside[box]]
    standardise = Standardisation.of(plan.channels, seen, ranges)
    positions = [start + stride * np.arange(side) for start, stride, side in zip(origin, step, shape, strict=True)]
    to_scan = np.block([[np.diag(step), origin[:, None]], [np.zeros(3), 1]])
    image = interpolate_axes(torch.from_numpy(unit), positions).contiguous()
    if plan.shading_mm:
        image = torch.stack([remove_shading(channel, plan.shading_mm / np.array(plan.spacing)) for channel in image])
    model_grid = Grid(tuple(shape), grid.affine @ to_scan)
    return Placed(image, standardise, model_grid, plan.axes, origin, step, inside is not None, flat_axes)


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


def _clip_spikes(channel: NDArray[np.float32], source: str) -> None:
    low, high = spike_limits(channel)
    if count := np.count_nonzero(channel < low) + np.count_nonzero(channel > high):
        np.clip(channel, low, high, out=channel)
        warn(
            f"{source} has {count} voxel(s) far outside the range of the others, {low:.4g} to {high:.4g}. They were "
            "clipped; if they are signal, set clip_spikes=false in task.plan or task.inference."
        )


def _require_room(shape: Sequence[int], scan: Volume, plan: Plan) -> None:
    if np.prod(shape, dtype=np.float64) > MAX_MODEL_VOXELS:
        raise InputError(
            f"{scan.source} would have {shape[::-1]} voxels at the model's spacing of {plan.spacing[::-1]} mm; the "
            f"limit is {MAX_MODEL_VOXELS:,}. Check its voxel size ({scan.grid.spacing.round(3).tolist()} mm), or crop "
            "it."
        )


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
