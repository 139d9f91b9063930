"""Improving one pair's field by gradient steps on local correlation, at the fixed image's own resolution."""

import math

import numpy as np
import torch
from torch import Tensor

from data.deform.grids import carry_field, carry_image, rescaled, smoothed_for, upright
from data.deform.pairs import Pair
from data.formats.scans import Grid
from funcs.deform.losses import LocalCorrelation, fold_penalty
from funcs.deform.settings import RefineSettings
from funcs.deform.stages.levels import along_axes, gaussian_weights
from models.deform.fields import filter_axes, forward_gradient
from models.warping import sample, sample_nearest, transform_coordinates, voxel_coordinates

# Determinants are pushed up from here, not from 0, so that the interpolated field stays unfolded too.
FOLD_MARGIN = 0.3


def refine(pair: Pair, field: Tensor, settings: RefineSettings, device: torch.device) -> Tensor:
    """`field` and the result are (D, *fixed shape) in fixed voxels, on the CPU."""
    grid = upright(pair.fixed.grid)
    factor = min(1, (settings.max_voxels / math.prod(grid.shape)) ** (1 / len(grid.shape)))
    shape = [max(2, int(side * factor)) for side in grid.shape]
    grid = rescaled(grid, shape, np.array(grid.shape) / shape)
    # Corrections are in a unit that is equally long on every axis, so that anisotropic voxels bias nothing.
    unit = math.prod(grid.spacing) ** (1 / len(grid.shape))
    spans = np.array(grid.shape) - 1
    cells = np.maximum(np.round(spans * grid.spacing / (settings.control_spacing * unit)), 1).astype(int)
    control = rescaled(grid, (cells + 1).tolist(), spans / cells)
    blur = [
        gaussian_weights(index[:, None] - index, settings.smoothing).to(device)
        for index in map(torch.arange, control.shape)
    ]
    enlarge = [_interpolation_matrix(*sides).to(device) for sides in zip(control.shape, grid.shape, strict=True)]

    voxels_per_unit, cells_per_unit = (along_axes(unit / each.spacing, device) for each in (grid, control))
    start = (voxel_coordinates(grid.shape) + carry_field(field, pair.fixed.grid, grid)).to(device)
    control_start = carry_field(field, pair.fixed.grid, control).to(device) / cells_per_unit
    start_gradient = forward_gradient(control_start[None]) * cells_per_unit
    to_moving = grid.indices_in(pair.aligned_grid)
    moving = smoothed_for(pair.moving.scaled, pair.aligned_grid, grid)[None].to(device)
    similarity = LocalCorrelation(
        carry_image(pair.fixed.scaled, pair.fixed.grid, grid)[None].to(device), settings.window
    )
    weights = _mask_weights(pair, grid, start.cpu()).to(device)

    parameters = torch.zeros(1, len(grid.shape), *control.shape, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([parameters], betas=(0.8, 0.95))
    with torch.enable_grad():
        for step in range(settings.steps):
            optimizer.param_groups[0]["lr"] = settings.step_size * min(1, 2 * (1 - step / settings.steps))
            correction = filter_axes(parameters, blur)
            indices = transform_coordinates(to_moving, start + filter_axes(correction, enlarge)[0] * voxels_per_unit)
            gradient = start_gradient + forward_gradient(correction) * cells_per_unit
            loss = (
                -(weights * similarity(sample(moving, indices[None], "border"))).mean()
                + settings.stiffness * gradient.square().mean()
                + settings.fold_weight * fold_penalty(gradient, FOLD_MARGIN).mean()
            )
            optimizer.zero_grad()
            # Summed over the control points, or on a large image each one's gradient sinks below Adam's epsilon.
            (loss * math.prod(control.shape)).backward()
            optimizer.step()
    correction = filter_axes(parameters.detach(), blur)[0] * cells_per_unit
    return field + carry_field(correction.cpu(), control, pair.fixed.grid)


def _mask_weights(pair: Pair, grid: Grid, start: Tensor) -> Tensor:
    """1 where both masks, if there are any, allow a comparison. `start` is the fixed voxels' first places on `grid`."""
    weights = torch.ones(1, *grid.shape)
    sides = ((pair.fixed, pair.fixed.grid, voxel_coordinates(grid.shape)), (pair.moving, pair.aligned_grid, start))
    for scan, placed, points in sides:
        if scan.mask is not None:
            indices = transform_coordinates(grid.indices_in(placed), points)
            weights *= sample_nearest(torch.from_numpy(scan.mask)[None], indices[None])
    return weights


def _interpolation_matrix(old: int, new: int) -> Tensor:
    return (1 - (torch.arange(old)[:, None] - torch.linspace(0, old - 1, new)).abs()).clamp(min=0)
