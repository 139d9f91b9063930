"""Judging an alignment by the images' edges, which is not what the fits maximise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data.deform.grids import carry_field
from data.deform.pairs import Pair
from data.formats.scans import Grid
from funcs.deform.stages.levels import CPU, LevelPair, Matrix, typical_side
from funcs.deform.stages.similarity import LocalFit, edge_features
from models.deform.fields import area_mean
from models.warping import transform_coordinates, voxel_coordinates

MAX_VOXELS = 2**21
REGIONS = 16  # along each axis
TYPICAL_SIDE = 40  # at which quality is reported and contrasts are compared; finer, noise would lower both


class Agreement(NamedTuple):
    quality: float  # 1 where all edges in the overlap run alike, and about 0 between unrelated images
    evidence: float  # the same sum before it is normalised, so that it grows with the overlap
    overlap: float  # the share of the smaller foreground that both images cover
    opposed: Callable[[], float]  # `LocalFit.opposed_share`, which few callers need
    regions: Tensor  # each region's part of `quality`


class Judge:
    """Scores alignments of two images, on voxels of which the smaller image has `side` along a typical axis."""

    def __init__(self, pair: Pair, side: int, box: Matrix | None = None, blurs_evenly: bool = False) -> None:
        """`box` is the part of the fixed image to look at.

        Interpolation blurs noise between voxels and not on them, so any motion would seem to help a noisy pair.
        `blurs_evenly` reads a quarter of a voxel to either side, which blurs about alike everywhere.
        """
        self._offsets = (-0.25, 0.25) if blurs_evenly else (0.0,)
        grid = pair.fixed.grid
        finest = float((grid.shape * grid.spacing).prod() / MAX_VOXELS) ** (1 / len(grid.shape))
        spacing = max(typical_side(pair) / side, pair.moving.grid.spacing.min(), finest)
        self._levels = LevelPair.of(pair, spacing, CPU, box)

    def __call__(self, pair: Pair, field: Tensor | None = None, grid: Grid | None = None) -> Agreement:
        """`field` is (D, *grid.shape) in the voxels of `grid`, which is the fixed image's unless given."""
        levels, fixed = self._levels, self._levels.fixed
        points = voxel_coordinates(fixed.grid.shape)
        if field is not None:
            points += carry_field(field, grid or pair.fixed.grid, fixed.grid)
        indices = transform_coordinates(levels.to_moving(pair), points)
        moved = torch.stack([levels.moving.read(indices + offset) for offset in self._offsets]).mean(0)
        mask = levels.overlap(indices)
        first, second = edge_features(fixed.values, mask), edge_features(moved, mask)
        products, norm = (first * second).sum(0), max(float(first.norm() * second.norm()), 1e-12)
        evidence = float(products.sum())
        regions = area_mean(products[None, None], [min(side, REGIONS) for side in products.shape]).flatten()
        regions *= products.numel() / len(regions) / norm
        size = abs(np.linalg.det(levels.to_moving(pair)))  # of a fixed voxel, in moving ones
        covered = fixed.foreground_share(mask * fixed.values), size * levels.moving.foreground_share(mask * moved)

        def opposed() -> float:
            return LocalFit(fixed.values, mask).opposed_share(moved)

        return Agreement(evidence / norm, evidence, min(max(covered), 1.0), opposed, regions)
