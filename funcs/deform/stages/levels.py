"""A pair at one resolution: both images blurred and thinned out, and the fixed one cut to what they share."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import and_

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from data.deform.grids import rescaled
from data.deform.pairs import Pair
from data.deform.scans import Scan
from data.formats.scans import Grid
from models.deform.fields import filter_axes
from models.devices import sent
from models.warping import sample, sample_nearest, transform_coordinates, voxel_coordinates

COARSEST_SIDE = 16  # voxels that the smaller image keeps along a typical axis
THINNEST_SIDE = 4
SLAB = 0.25  # the most that a slab's thickness is of its width
BACKGROUND = 0.05  # of intensities in 0..1
MARGIN = 0.04  # kept around the region of interest, as a share of its longest side

CPU = torch.device("cpu")

Matrix = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Level:
    grid: Grid
    values: Tensor  # (*shape)
    mask: Tensor | None  # (*shape), 1 where the image counts

    @classmethod
    def of(cls, scan: Scan, spacing: float, device: torch.device, box: Matrix | None = None) -> "Level":
        """`scan` with voxels of `spacing` mm, or its own where they are longer. `box` is (2, D) indices to keep."""
        spans = tuple(slice(None) for _ in scan.grid.shape) if box is None else tuple(map(slice, *box.astype(int)))
        values = torch.from_numpy(scan.scaled[spans]).to(device)
        whole = scan.grid.affine.copy()
        whole[:3, 3] += 0 if box is None else whole[:3, : values.ndim] @ box[0]
        cut = Grid(tuple(values.shape), whole)
        sides = np.array(cut.shape)
        shape = np.minimum(np.maximum(np.round(sides * cut.spacing / spacing), THINNEST_SIDE), sides).astype(int)
        thinning = [_thinning_matrix(old, new).to(device) for old, new in zip(sides, shape, strict=True)]

        def thinned(image: Tensor) -> Tensor:
            return image.contiguous() if (shape == sides).all() else filter_axes(image[None, None], thinning)[0, 0]

        grid = rescaled(cut, shape.tolist(), sides / shape)
        if scan.mask is None:
            return cls(grid, thinned(values), None)
        mask = torch.from_numpy(scan.mask[spans]).to(device).float()
        share = thinned(mask)  # divided out, so that nothing from outside the mask is blurred into it
        inner = thinned(values * mask) / share.clamp(min=1e-6)
        return cls(grid, torch.where(share > 1e-3, inner, thinned(values)), (share > 0.25 * share.max()).float())

    def read(self, indices: Tensor) -> Tensor:
        """The image at (D, *T) indices; beyond its faces, their values."""
        return sample(self.values[None, None], indices[None], "border")[0, 0]

    def counts_at(self, indices: Tensor) -> Tensor:
        """1 where (D, *T) indices lie in the image and its mask, and otherwise 0."""
        if self.mask is not None:
            return sample_nearest(self.mask[None], indices[None])[0]
        inside = [
            (axis - (side - 1) / 2).abs_() < side / 2 for axis, side in zip(indices, self.grid.shape, strict=True)
        ]
        return reduce(and_, inside).float()  # several times faster than `all` along a first axis

    def foreground_share(self, part: Tensor) -> float:
        """How many of `part`'s voxels are foreground, over how many of this image's are."""
        whole = self.values if self.mask is None else self.values * self.mask
        return int((part > BACKGROUND).sum()) / max(int((whole > BACKGROUND).sum()), 1)


@dataclass(frozen=True, eq=False)
class LevelPair:
    fixed: Level
    moving: Level

    @classmethod
    def of(cls, pair: Pair, spacing: float, device: torch.device, box: Matrix | None = None) -> "LevelPair":
        return cls(Level.of(pair.fixed, spacing, device, box), Level.of(pair.moving, spacing, device))

    def indices(self, pair: Pair) -> Tensor:
        """(D, *fixed shape): where `pair`'s alignment puts each fixed voxel in the moving level."""
        voxels = voxel_coordinates(self.fixed.grid.shape, self.fixed.values.device)
        return transform_coordinates(self.to_moving(pair), voxels)

    def to_moving(self, pair: Pair) -> Matrix:
        return self.fixed.grid.indices_in(pair.aligned(self.moving.grid))

    def overlap(self, indices: Tensor) -> Tensor:
        inside = self.moving.counts_at(indices)
        return inside if self.fixed.mask is None else inside * self.fixed.mask


def typical_side(pair: Pair) -> float:
    """The geometric mean of the smaller field of view's sides, in mm."""
    return min(math.prod(_sides(scan)) ** (1 / len(scan.grid.shape)) for scan in (pair.fixed, pair.moving))


def slab_normal(pair: Pair) -> Matrix | None:
    """If either field of view is a thin slab, the unit vector across it, in the fixed image's `frame_of`."""
    frame = frame_of(pair.fixed.grid)
    for scan, grid in ((pair.fixed, pair.fixed.grid), (pair.moving, pair.aligned_grid)):
        sides = _sides(scan)
        if sides.min() < SLAB * np.sort(sides)[1]:
            across = np.linalg.inv(grid.indices_in(frame)[:-1, :-1])[sides.argmin()]
            return across / np.linalg.norm(across)
    return None


def _sides(scan: Scan) -> Matrix:
    """Of the field of view, in mm. A mask's box stands for its image's."""
    return (scan.grid.shape if scan.mask is None else np.ptp(bounding_box(scan.mask), axis=0)) * scan.grid.spacing


def level_spacings(pair: Pair, max_voxels: int, box: Matrix | None = None) -> list[float]:
    """In mm, coarse to fine, halving down to the finest that both images have and that `max_voxels` allows."""
    grid = pair.fixed.grid
    sides = np.array(grid.shape) if box is None else box[1] - box[0]
    spacings = [float(max(grid.spacing.min(), pair.moving.grid.spacing.min()))]
    while np.minimum(sides * grid.spacing / spacings[0], sides).prod() > max_voxels:
        spacings[0] *= 1.05
    side = typical_side(pair)
    while side / (2 * spacings[0]) >= COARSEST_SIDE:
        spacings.insert(0, 2 * spacings[0])
    return spacings


def shared_box(pair: Pair) -> Matrix:
    """(2, D) fixed indices, from and up to: the fixed image's foreground that the moving one covers, and a margin."""
    grid = pair.fixed.grid
    levels = LevelPair.of(pair, max(grid.shape * grid.spacing) / 48, CPU)
    shared = (levels.overlap(levels.indices(pair)) * levels.fixed.values > BACKGROUND).numpy()
    if not shared.any():
        return np.array([np.zeros(len(grid.shape)), grid.shape])
    box = bounding_box(shared) * np.array(grid.shape) / shared.shape
    margin = np.maximum(MARGIN * max((box[1] - box[0]) * grid.spacing) / grid.spacing, THINNEST_SIDE / 2)
    return np.clip([np.floor(box[0] - margin), np.ceil(box[1] + margin)], 0, grid.shape)


def bounding_box(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """(2, D): the first index of a mask that is not empty, and the one past its last."""
    return np.array([(side.start, side.stop) for side in ndimage.find_objects(mask.view(np.uint8))[0]]).T


def frame_of(grid: Grid) -> Grid:
    """A grid whose indices are millimetres from `grid`'s centre, at right angles and as near its axes as can be."""
    dims = len(grid.shape)
    left, _, right = np.linalg.svd(grid.affine[:3, :3])
    affine = np.eye(4)
    affine[:3, :3] = left @ right
    affine[:3, 3] = grid.affine[:3, :dims] @ (np.array(grid.shape) - 1) / 2 + grid.affine[:3, 3]
    return Grid((1,) * dims, affine)


def moved_by(pair: Pair, motion: Matrix, frame: Grid) -> Pair:
    """`pair`, aligned so that a fixed point first goes through `motion`, a (D+1, D+1) matrix in `frame`."""
    axes = [*range(len(frame.shape)), 3]
    spatial = np.eye(4)
    spatial[np.ix_(axes, axes)] = motion
    return pair.with_matrix(pair.matrix @ frame.affine @ spatial @ np.linalg.inv(frame.affine))


def angle_between(first: Matrix, second: Matrix) -> float:
    """In degrees, between the rotations nearest to two (D, D) matrices."""
    left, _, right = np.linalg.svd(np.linalg.solve(first, second))
    return float(np.degrees(np.arccos(np.clip((np.trace(left @ right) - len(left)) / 2 + 1, -1, 1))))


def along_axes(values: Matrix, device: torch.device) -> Tensor:
    """A factor for each axis, shaped to multiply a (D, *S) field."""
    return sent(values, device, torch.float32).view(-1, *[1] * len(values))


def _thinning_matrix(old: int, new: int) -> Tensor:
    """(old, new): a Gaussian around each new centre, as wide as is needed against aliasing."""
    if old == new:
        return torch.eye(old)
    step = old / new
    distances = torch.arange(old)[:, None] - ((torch.arange(new) + 0.5) * step - 0.5)
    return gaussian_weights(distances, max(0.4 * step, 0.5))


def gaussian_weights(distances: Tensor, sigma: float) -> Tensor:
    """Columns that sum to one. Far weights are exactly zero, since a CPU multiplies denormal numbers very slowly."""
    weights = (-0.5 * (distances / max(sigma, 1e-3)) ** 2).softmax(0)
    return weights * (weights > 1e-5)
