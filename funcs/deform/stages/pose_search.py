"""Finding the pose: for each of many rotations, every translation at once, by FFT (after Öfverstedt et al., 2022)."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from nibabel.affines import from_matvec
from scipy.fft import next_fast_len
from scipy.spatial.transform import Rotation
from torch import Tensor

from data.deform.pairs import Pair
from data.formats.scans import Grid
from funcs.deform.stages.levels import CPU, Level, LevelPair, Matrix, angle_between, frame_of, moved_by, typical_side
from funcs.deform.stages.similarity import edge_features
from models.warping import transform_coordinates, voxel_coordinates

SIDE, LONGEST_SIDE = 22, 48  # voxels along the smaller image's typical axis, and at most along any
TURN = np.radians(25)  # between neighbouring rotations; a fit reaches further than half of it
DISTINCT = 45  # degrees between poses that a fit would not bring together


def nearby_rotations(dims: int) -> list[Matrix]:
    """None, and one turn about any of the axes: how people lie in a scanner."""
    vectors = (
        itertools.product((0, -TURN, TURN), repeat=3) if dims == 3 else ((0, 0, turn) for turn in (0, -TURN, TURN))
    )
    return list(
        Rotation.from_rotvec([one for one in vectors if np.count_nonzero(one) < 3]).as_matrix()[:, :dims, :dims]
    )


def square_rotations(dims: int) -> list[Matrix]:
    """The right-angled ones, which wrong headers cause."""
    group = Rotation.create_group("O" if dims == 3 else "C4")
    return list(group[group.magnitude() > 0.1].as_matrix()[:, :dims, :dims])


def all_rotations(dims: int) -> list[Matrix]:
    """Enough that a fit reaches any from one of them."""
    if dims == 2:
        return list(Rotation.from_rotvec(np.outer(np.radians(range(0, 360, 15)), [0, 0, 1])).as_matrix()[:, :2, :2])
    turns = Rotation.from_rotvec([(0, 0, 0), *(np.radians(35) * sign * axis for axis in np.eye(3) for sign in (-1, 1))])
    return [turn @ square for square in Rotation.create_group("O").as_matrix() for turn in turns.as_matrix()]


def likely_poses(pair: Pair, rotations: Sequence[Matrix], count: int) -> list[Pair]:
    """The `count` distinct rotations under which most edges agree, each with its best translation."""
    found = [(float(scores.max()), place(int(scores.argmax()))) for scores, place in _translations(pair, rotations)]
    poses: list[Pair] = []
    for _, pose in sorted(found, key=lambda entry: -entry[0]):
        if len(poses) < count and all(angle_between(pose.linear, kept.linear) > DISTINCT for kept in poses):
            poses.append(pose)
    return poses


def likely_levels(pair: Pair, normal: Matrix, count: int) -> list[Pair]:
    """A slab, unturned, at the `count` levels along its `normal` where most edges agree.

    A body's outline is much the same at every level, so only a fit tells them apart.
    """
    ((scores, place),) = _translations(pair, [np.eye(len(normal))])
    poses = []
    for _ in range(count):
        if scores.max() > 0:
            poses.append(place(best := int(scores.argmax())))
            level = np.unravel_index(best, scores.shape)[axis := int(np.abs(normal).argmax())]
            scores.movedim(axis, 0)[np.arange(level - 1, level + 2) % scores.shape[axis]] = 0
    return poses


def _translations(pair: Pair, rotations: Sequence[Matrix]) -> Iterator[tuple[Tensor, Callable[[int], Pair]]]:
    """For each rotation, every translation's score, and what gives the pose for a flat index into those."""
    frame = frame_of(pair.fixed.grid)
    longest = max(max(scan.grid.shape * scan.grid.spacing) for scan in (pair.fixed, pair.moving))
    spacing = max(typical_side(pair) / SIDE, longest / LONGEST_SIDE)
    levels = LevelPair.of(pair, spacing, CPU)
    fixed, fixed_corner = _features(levels.fixed, levels.fixed.grid, frame, spacing)
    spectra: dict[tuple[int, ...], Tensor] = {}

    def placed(turned: Pair, corner: Matrix, sides: Sequence[int], shape: tuple[int, ...], index: int) -> Pair:
        centred = (np.array(sides) - fixed.shape[1:]) // 2 - np.array(shape) // 2
        shift = (np.array(np.unravel_index(index, shape)) - centred) % shape + centred
        return moved_by(turned, from_matvec(np.eye(len(shape)), corner - fixed_corner + spacing * shift), frame)

    for rotation in rotations:
        turned = moved_by(pair, from_matvec(rotation), frame)
        moving, moving_corner = _features(levels.moving, turned.aligned(levels.moving.grid), frame, spacing)
        # Short of the full sum of the sides: only shifts that leave little overlap are confused with each other.
        sides = zip(fixed.shape[1:], moving.shape[1:], strict=True)
        shape = tuple(next_fast_len(max(both) + (min(both) + 1) // 2, real=True) for both in sides)
        if shape not in spectra:
            spectra[shape] = torch.fft.rfftn(fixed, shape).conj().resolve_conj()
        scores = torch.fft.irfftn((torch.fft.rfftn(moving, shape) * spectra[shape]).sum(0), shape)
        yield scores, partial(placed, turned, moving_corner, moving.shape[1:], shape)


def _features(level: Level, placed: Grid, frame: Grid, spacing: float) -> tuple[Tensor, Matrix]:
    """The edges of an image that lies on `placed`, on a box along `frame`'s axes; and that box's first voxel in it."""
    to_frame, half = placed.indices_in(frame), np.array(placed.shape) / 2
    # An ellipsoid's reach, not the box's: the corners of a scan hold little, and would double the work.
    reach = np.linalg.norm(to_frame[:-1, :-1] * half, axis=1)
    shape = np.maximum(np.ceil(2 * reach / spacing), 3).astype(int)
    from_box = np.diag([*[spacing] * len(shape), 1.0])
    from_box[:-1, -1] = to_frame[:-1] @ [*(half - 0.5), 1] - spacing * (shape - 1) / 2
    indices = transform_coordinates(frame.indices_in(placed) @ from_box, voxel_coordinates(shape.tolist()))
    return edge_features(level.read(indices), level.counts_at(indices)), from_box[:-1, -1]
