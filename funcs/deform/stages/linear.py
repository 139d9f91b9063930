"""Rigid and affine fits of local correlation, coarse to fine."""

import itertools

import numpy as np
import torch
from scipy.linalg import expm, null_space
from torch import Tensor

from data.deform.pairs import Pair
from funcs.deform.stages.levels import LevelPair, Matrix, frame_of, level_spacings, moved_by, shared_box, slab_normal
from funcs.deform.stages.similarity import LocalFit, slopes_of
from models.warping import transform_coordinates, voxel_coordinates

LONGEST_STEP, SHORTEST_STEP = 1.0, 0.01  # in voxels of the level
DAMPING = 0.02  # holds back motions that the images say little about, such as a thin slab's stretch
MAX_BOOST = 30.0
CURVATURE_SAMPLES = 2**15
ROUGH_VOXELS, FINE_VOXELS = 2**18, 2**21
STEPS, FINE_STEPS = 30, 6  # at most, on levels of up to ROUGH_VOXELS and on the others
MOST_SCALE = 2.5  # either way; a fit between unrelated images would flatten one of them


def align(pair: Pair, rigid: bool, device: torch.device, max_voxels: int = FINE_VOXELS) -> Pair:
    """From an alignment that is about right, the best rigid or affine one."""
    box = shared_box(pair)
    for spacing in level_spacings(pair, max_voxels, box):
        levels = LevelPair.of(pair, spacing, device, box)
        pair = fit_linear(pair, levels, rigid, STEPS if levels.fixed.values.numel() <= ROUGH_VOXELS else FINE_STEPS)
    return pair


def fit_linear(pair: Pair, levels: LevelPair, rigid: bool, steps: int = STEPS) -> Pair:
    """Gauss-Newton steps from `pair`'s alignment, lengthened as Barzilai and Borwein (1988) do.

    Only the pull inside the overlap is followed, never the overlap's size, or a slab would be stretched over a head.
    """
    grid = levels.fixed.grid
    frame, dims, voxel = frame_of(grid), len(grid.shape), float(grid.spacing.max())
    generators, to_voxels = _generators(dims, rigid, slab_normal(pair)), frame.indices_in(grid)[:-1, :-1]
    in_voxels = (to_voxels @ generators[:, :-1]).reshape(len(generators), -1)
    voxels = voxel_coordinates(grid.shape, levels.fixed.values.device)
    points = transform_coordinates(grid.indices_in(frame), voxels).flatten(1)
    points = points.new_ones(dims + 1, points.shape[1]).slice_scatter(points, end=dims)

    boost, previous = 4.0, None
    for _ in range(steps):
        indices = transform_coordinates(levels.to_moving(pair), voxels)
        moved = levels.moving.read(indices)
        pull, slopes = LocalFit(levels.fixed.values, levels.overlap(indices)).pull(moved), slopes_of(moved)
        gradient = in_voxels @ _as_matrix((slopes * pull.gain).flatten(1) @ points.T).ravel()
        if not gradient.any():
            break
        if previous is None:
            curvature, spread = _curvature(slopes * pull.curvature.clamp(min=0).sqrt(), points)
            curvature = in_voxels @ curvature @ in_voxels.T
            # The mean squared displacement in mm that each pair of parameters causes.
            lengths = np.einsum("aij,jk,bik->ab", generators, spread, generators)
            curvature += DAMPING * np.trace(np.linalg.solve(lengths, curvature)) / len(lengths) * lengths
        else:
            step, earlier = previous
            drop = step @ (earlier - gradient)
            boost = float(np.clip(step @ curvature @ step / drop if drop > 0 else 2 * boost, 0.25, MAX_BOOST))
        step = boost * np.linalg.solve(curvature, gradient)
        length = np.sqrt(step @ lengths @ step) / voxel
        step *= min(1, LONGEST_STEP / length)
        stepped = moved_by(pair, expm(np.tensordot(step, generators, 1)), frame)
        if np.abs(np.log(np.linalg.svd(stepped.linear, compute_uv=False))).max() > np.log(MOST_SCALE):
            break
        pair, previous = stepped, (step, gradient)
        if length < SHORTEST_STEP:
            break
    return pair


def _generators(dims: int, rigid: bool, normal: Matrix | None) -> Matrix:
    """(P, D+1, D+1): the small motions that span the family.

    Across a slab, whose `normal` is given, there is too little to measure a stretch or a shear by.
    """
    units = np.eye((dims + 1) ** 2).reshape(dims + 1, dims + 1, dims + 1, dims + 1)
    if not rigid and normal is None:
        return units[:dims].reshape(-1, dims + 1, dims + 1)
    turns = [units[first, second] - units[second, first] for first, second in itertools.combinations(range(dims), 2)]
    within: list[Matrix] = [] if rigid or normal is None else [np.append(way, 0) for way in null_space(normal[None]).T]
    stretches = [np.outer(a, b) + np.outer(b, a) for a, b in itertools.combinations_with_replacement(within, 2)]
    return np.array([*turns, *units[:dims, dims], *stretches])


def _curvature(slopes: Tensor, points: Tensor) -> tuple[Matrix, Matrix]:
    """Gauss-Newton's matrix for all entries of an affine map, and the second moments of the points that feed it."""
    rows = slopes.flatten(1)
    weights = rows.square().sum(0)
    chunks = zip(rows.split(CURVATURE_SAMPLES, 1), points.split(CURVATURE_SAMPLES, 1), strict=True)
    parts = ((some[:, None] * places).flatten(0, 1) for some, places in chunks)
    curvature = torch.stack([part @ part.T for part in parts]).sum(0)
    spread = _as_matrix((points * weights) @ points.T / weights.sum())
    return _as_matrix(curvature), spread + 1e-4 * np.diag([*[np.trace(spread)] * (len(spread) - 1), 0])


def _as_matrix(values: Tensor) -> Matrix:
    return values.cpu().double().numpy()
