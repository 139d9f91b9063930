"""The deformable stage: small smooth steps that raise the local fit, composed one on another, coarse to fine.

The loop is that of diffeomorphic demons (Vercauteren et al., 2009), with momentum and a control grid.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.linalg import expm
from torch import Tensor

from data.deform.grids import carry_field, rescaled
from data.deform.pairs import Pair
from data.formats.scans import Grid
from funcs.deform.settings import DeformableSettings
from funcs.deform.stages.agreement import TYPICAL_SIDE, Judge
from funcs.deform.stages.levels import CPU, LevelPair, along_axes, gaussian_weights, level_spacings, shared_box
from funcs.deform.stages.similarity import OTHER_CONTRAST, LocalFit, slopes_of
from models.deform.fields import filter_axes
from models.devices import sent
from models.warping import sample, transform_coordinates, voxel_coordinates

# Lengths are in units of the level's spacing, which is the same along every axis even where voxels are not.
CONTROL_SPACING = 2.0
LONGEST_STEP = 0.5  # a quarter of a control cell, so that no step folds
STEP_GAIN = 2.0  # Gauss-Newton's estimate of the curvature is too high, as it takes noise for structure
MOMENTUM = 0.5
DAMPING = 0.02  # the curvature below which a region mostly follows its neighbours
EDGE_DOUBT = 0.6  # how far apart two contrasts may show one edge
REFRESH_STEPS = 5  # between updates of the overlap and the curvature, which change slowly


def fit_deformable(
    pair: Pair,
    start: Tensor,
    settings: DeformableSettings,
    device: torch.device,
    is_needed: Callable[[Tensor, Grid], bool] | None = None,
) -> Tensor:
    """`start` and the result are (D, *fixed shape) in fixed voxels, on the CPU.

    `is_needed` is shown the field of the coarse levels and its grid. If it declines, the result is `start` itself.
    """
    box = shared_box(pair)
    spacings = level_spacings(pair, settings.max_voxels, box)

    def fitted(field: Tensor, grid: Grid, spacings: Sequence[float], steps: int) -> tuple[Tensor, Grid]:
        for spacing in spacings:
            levels = LevelPair.of(pair, spacing, device, box)
            control = ControlGrid(levels.fixed.grid, spacing, settings, device)
            starts = (carry_field(*source, control.grid).to(device) for source in ((field, grid), (start, whole)))
            field, grid = _fit_level(pair, levels, control, list(starts), steps).cpu(), control.grid
        return field, grid

    whole = pair.fixed.grid
    rough = fitted(start, whole, spacings[:-1] or spacings, settings.coarse_steps)
    if is_needed and not is_needed(*rough):
        return start
    field = carry_field(*fitted(*rough, spacings[-1:], settings.steps), whole)
    if Judge(pair, TYPICAL_SIDE)(pair, *rough).opposed() > OTHER_CONTRAST:
        # Motion within the doubt is faded out, and motion of twice that or more is left as it is.
        doubts = along_axes(EDGE_DOUBT * spacings[-1] / whole.spacing, CPU)
        field *= -(-(field / doubts).square().sum(0)).expm1()
    return field


class ControlGrid:
    """Where a level's field is kept, with a matrix per axis for each way of filtering onto, within and off it."""

    def __init__(self, level: Grid, spacing: float, settings: DeformableSettings, device: torch.device) -> None:
        spans = np.array(level.shape) - 1
        cells = np.clip(np.round(spans * level.spacing / (CONTROL_SPACING * spacing)), 1, spans).astype(int)
        self.grid = rescaled(level, (cells + 1).tolist(), spans / cells)
        self.gather, self.enlarge, self.relax = [], [], []
        for side, nodes, voxel, cell in zip(level.shape, cells + 1, level.spacing, self.grid.spacing, strict=True):
            distances = torch.arange(side)[:, None] - torch.linspace(0, side - 1, nodes)
            self.gather.append(gaussian_weights(distances, settings.step_smoothing * spacing / voxel).to(device))
            self.enlarge.append((1 - distances.T.abs() * voxel / cell).clamp(min=0).to(device))
            self.relax.append(_diffusion_matrix(nodes, settings.field_smoothing * spacing / cell).to(device))

        self.voxels_per_unit = along_axes(spacing / level.spacing, device)
        self.cells_per_unit = along_axes(spacing / self.grid.spacing, device)


def _fit_level(pair: Pair, levels: LevelPair, control: ControlGrid, starts: Sequence[Tensor], steps: int) -> Tensor:
    """`starts` and the result are fields on the control grid, in its cells."""
    device = starts[0].device
    nodes = voxel_coordinates(control.grid.shape, device)
    to_moving = sent(control.grid.indices_in(pair.aligned(levels.moving.grid)), device, torch.float32)

    def indices_of(field: Tensor) -> Tensor:
        return filter_axes(transform_coordinates(to_moving, nodes + field)[None], control.enlarge)[0]

    # Blur moves an edge one way in one contrast and the other way in another, so coarser levels can do harm.
    fit = LocalFit(levels.fixed.values, levels.overlap(indices_of(starts[0])))
    field = max(starts, key=lambda start: fit.score(levels.moving.read(indices_of(start))))
    velocity = torch.zeros_like(field)
    for step in range(steps):
        indices = indices_of(field)
        moved = levels.moving.read(indices)
        if refreshes := step % REFRESH_STEPS == 0:
            fit = LocalFit(levels.fixed.values, levels.overlap(indices))
        pull, slopes = fit.pull(moved), slopes_of(moved).mul_(control.voxels_per_unit)
        if refreshes:
            curvature = filter_axes((pull.curvature * slopes.square().sum(0))[None, None], control.gather)[0] + DAMPING
        force = filter_axes(slopes.mul_(pull.gain)[None], control.gather)[0]
        velocity = MOMENTUM * velocity + STEP_GAIN * force / curvature
        velocity /= (velocity.square().sum(0).sqrt() / LONGEST_STEP).clamp(min=1)
        move = velocity * control.cells_per_unit
        field = filter_axes(move + sample(field[None], (nodes + move)[None], "border"), control.relax)[0]
    return field


def _diffusion_matrix(length: int, sigma: float) -> Tensor:
    """Blurs with the variance sigma², also where that is far less than a cell and a sampled Gaussian would not."""
    neighbours = np.eye(length, k=1) + np.eye(length, k=-1)
    matrix = expm((neighbours - np.diag(neighbours.sum(0))) * sigma**2 / 2)
    matrix *= matrix > 1e-6
    return torch.from_numpy(matrix / matrix.sum(0)).float()
