"""Moving arrays between grids: by copying where the voxels coincide, axis by axis where the axes do, else freely."""

import math
from collections.abc import Sequence
from typing import Any

import nibabel
import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray
from torch import Tensor

from data.formats.scans import Grid, Volume
from models.warping import resample

Box = tuple[slice, ...]


def on_grid(image: Volume, grid: Grid) -> NDArray[np.float32]:
    if image.grid.matches(grid):
        return image.array
    return resample(torch.from_numpy(image.array), grid.indices_in(image.grid), grid.shape).numpy()


def copied_onto(labels: Volume, grid: Grid) -> NDArray[Any] | None:
    """Flipped, permuted, cropped and padded with 0; None unless that is all it takes."""
    matrix = grid.indices_in(labels.grid)[:3]
    whole = np.rint(matrix).astype(int)
    is_permutation = np.array_equal(whole[:, :3] @ whole[:, :3].T, np.eye(3))
    if labels.array.ndim != 3 or not is_permutation or (np.abs(matrix - whole) @ [*grid.shape, 1]).max() > 0.01:
        return None
    axes = np.abs(whole[:, :3]).argmax(0)
    array, targets, sources = labels.array.transpose(axes), [], []
    for axis, own in enumerate(axes):
        side, offset = array.shape[axis], whole[own, 3]
        if whole[own, axis] < 0:
            array, offset = np.flip(array, axis), side - 1 - offset
        start, stop = np.clip([-offset, side - offset], 0, grid.shape[axis])
        targets.append(slice(start, stop))
        sources.append(slice(start + offset, stop + offset))
    laid = np.zeros_like(array, shape=grid.shape)
    laid[*targets] = array[*sources]
    return laid


def covered_by(scan: Grid, grid: Grid) -> NDArray[np.bool_]:
    """Which voxel centres of `grid` lie within the faces of `scan`. It broadcasts to `grid.shape`."""
    inside, indices = np.ones((1, 1, 1), bool), np.indices(grid.shape, np.float32, sparse=True)
    for (*steps, start), side in zip(grid.indices_in(scan)[:3].tolist(), scan.shape, strict=True):
        terms = (step * index for step, index in zip(steps, indices, strict=True) if abs(step) * index.size > 1e-3)
        inside = inside & (np.abs(sum(terms, start - (side - 1) / 2)) <= side / 2)
    return inside


def obliquity(grid: Grid) -> float:
    """The largest angle between an axis of the grid and the nearest axis of the world, in degrees."""
    return float(np.degrees(np.arccos(np.abs(grid.affine[:3, :3] / grid.spacing).max(0).clip(max=1))).max())


def upright_grid(grid: Grid, axes: str, spacing: Sequence[float]) -> Grid:
    """The smallest grid that holds `grid`, and whose axes point exactly in the directions `axes`."""
    linear = np.zeros((3, 3))
    for axis, (direction, sign) in enumerate(nibabel.orientations.axcodes2ornt(tuple(axes))):
        linear[int(direction), axis] = sign * spacing[axis]
    shape = np.ceil(np.abs(np.linalg.solve(linear, grid.affine[:3, :3])) @ grid.shape).astype(int)
    centre = apply_affine(grid.affine, (np.array(grid.shape) - 1) / 2)
    return Grid(tuple(shape.tolist()), from_matvec(linear, centre - linear @ (shape - 1) / 2))


def interpolate_axes(volume: Tensor, positions: Sequence[NDArray[np.float64]]) -> Tensor:
    """Trilinear samples of (C, Z, Y, X) at the product of three position lists; 0 beyond the outer voxels' faces.

    The result may be a view of `volume`.
    """
    # Cropped first, because index_select copies the whole of a channels-last tensor, however little it is asked for.
    box = read_by(positions, volume.shape[1:])
    volume, positions = volume[:, *box], [p - part.start for p, part in zip(positions, box, strict=True)]

    def sent(values: NDArray[Any], dtype: torch.dtype) -> Tensor:  # narrowed on the host: MPS has no float64
        return torch.from_numpy(values).to(dtype).to(volume.device)

    for axis, position in sorted(enumerate(positions, 1), key=lambda item: len(item[1]) / volume.shape[item[0]]):
        side = volume.shape[axis]
        if np.array_equal(position, np.arange(side)):
            continue
        along_axis = [-1 if other == axis else 1 for other in range(4)]
        inside = position.clip(0, side - 1)
        below = volume.index_select(axis, sent(inside, torch.long))
        if (fractions := inside % 1).any():
            above = volume.index_select(axis, sent(np.ceil(inside), torch.long))
            below.lerp_(above, sent(fractions, torch.float32).view(along_axis))
        is_near = np.abs(position - inside) <= 0.5
        volume = below if is_near.all() else below.mul_(sent(is_near, torch.bool).view(along_axis))
    return volume


def read_by(positions: Sequence[NDArray[np.float64]], shape: Sequence[int]) -> Box:
    """The voxels that interpolating at these positions reads."""
    ends = [np.clip([p.min(), p.max()], 0, side - 1) for p, side in zip(positions, shape, strict=True)]
    return tuple(slice(math.floor(low), math.ceil(high) + 1) for low, high in ends)


def bounding_box(mask: NDArray[np.bool_]) -> Box:
    """Of the whole array, when the mask is empty."""
    axes = range(mask.ndim)
    shadows = [np.asarray(mask.any(tuple(other for other in axes if other != axis))) for axis in axes]
    return tuple(slice(int(shadow.argmax()), len(shadow) - int(shadow[::-1].argmax())) for shadow in shadows)
