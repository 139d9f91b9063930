"""Organs that slide past still ones, as the lungs do past the ribs: a smooth field would drag the still ones along."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from data.deform.grids import carry_field
from data.deform.pairs import Pair
from funcs.deform.settings import DeformableSettings
from funcs.deform.stages.deformable import fit_deformable
from funcs.deform.stages.levels import CPU, LevelPair, gaussian_weights, level_spacings
from models.deform.fields import filter_axes, unfolded
from models.warping import resample, transform_coordinates, voxel_coordinates

MAX_VOXELS = 2**21
TISSUES = 6  # bands of intensity; evidence is pooled only among voxels of like intensity, so it stops at a boundary
REACH = 2.0  # Gaussian sigma of the pooling, in the finest voxels
LEAST_NOISE = 0.02  # of intensities in 0..1: smaller differences tell nothing
# How much better standing still must fit, in log squared difference: to be chosen, and to be beyond chance.
BETTER, FAR_BETTER = 0.1, 0.5
LEAST_SHARE = 0.002  # of the voxels that must fit far better, before any is taken to stand still
STIFFENING = 2.5


def with_still_parts(
    pair: Pair, field: Tensor, alignments: Sequence[Pair], settings: DeformableSettings, device: torch.device
) -> Tensor:
    """`field`, unless a part of the images fits one of the rigid `alignments` far better. For one contrast only.

    That part is then left to the alignment, and the rest is fitted without it. Fields are (D, *fixed shape) in fixed
    voxels, and are followed by `pair`'s alignment.
    """
    whole = pair.fixed.grid
    levels = LevelPair.of(pair, level_spacings(pair, MAX_VOXELS)[-1], CPU)
    rivals = [(_advantage(levels, pair, field, still), still) for still in alignments]
    advantage, still = max(rivals, key=lambda rival: int((rival[0] > FAR_BETTER).sum()))
    if (advantage > FAR_BETTER).float().mean() < LEAST_SHARE:
        return field
    share = resample((advantage / BETTER).clamp(0, 1)[None], whole.indices_in(levels.fixed.grid), whole.shape, "border")
    moves = (share[0] < 0.5).numpy() & (True if pair.fixed.mask is None else pair.fixed.mask)
    if moves.any():
        # With the jump taken out of it, the motion that is left is smooth, and a supple field would only add noise.
        stiffer = {name: STIFFENING * getattr(settings, name) for name in ("step_smoothing", "field_smoothing")}
        rest = replace(pair, fixed=replace(pair.fixed, mask=moves))
        field = fit_deformable(rest, field, replace(settings, **stiffer), device)
    voxels = voxel_coordinates(whole.shape)
    to_still = np.linalg.solve(whole.indices_in(pair.aligned_grid), whole.indices_in(still.aligned_grid))
    return unfolded(torch.lerp(field, transform_coordinates(to_still, voxels) - voxels, share))


def _advantage(levels: LevelPair, pair: Pair, field: Tensor, still: Pair) -> Tensor:
    """At each of the level's voxels, how much better `still` fits than the field does."""
    fixed, grid = levels.fixed.values, levels.fixed.grid
    points = voxel_coordinates(grid.shape) + carry_field(field, pair.fixed.grid, grid)
    moved, kept = transform_coordinates(levels.to_moving(pair), points), levels.indices(still)
    errors = [(levels.moving.read(indices) - fixed).square() for indices in (moved, kept)]
    noise = max(LEAST_NOISE**2, 4 * float(errors[0].median()))
    bands = 1 - ((TISSUES - 1) * fixed - torch.arange(TISSUES).view(-1, *[1] * fixed.ndim)).abs()
    bands = bands.clamp(min=0) * levels.overlap(kept)
    blurs = [
        gaussian_weights(torch.arange(side)[:, None] - torch.arange(side), REACH * grid.spacing.min() / voxel)
        for side, voxel in zip(grid.shape, grid.spacing, strict=True)
    ]
    sums = filter_axes(torch.stack([bands * ((errors[0] + noise) / (errors[1] + noise)).log(), bands]), blurs)
    return (bands * sums[0]).sum(0) / (bands * sums[1]).sum(0).clamp(min=1e-6)
