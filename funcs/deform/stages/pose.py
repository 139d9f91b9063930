"""Finding the pose: fit the likeliest ones rigidly on coarse images, and keep the one whose edges agree best."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from data.deform.image_files import PictureGrid
from data.deform.pairs import Pair
from funcs.deform.stages.agreement import Agreement, Judge
from funcs.deform.stages.levels import BACKGROUND, CPU, LevelPair, angle_between, slab_normal, typical_side
from funcs.deform.stages.linear import fit_linear
from funcs.deform.stages.pose_search import (
    DISTINCT,
    all_rotations,
    likely_levels,
    likely_poses,
    nearby_rotations,
    square_rotations,
)

SIDE = 24  # voxels along a typical axis, on which poses are fitted and compared
# Each search with the number of its poses that are fitted. The next one runs only while the best pose is in doubt.
SEARCHES = ((nearby_rotations, 2), (square_rotations, 1), (all_rotations, 3))
CONVINCING = 0.55  # a quality that no wrong pose of a head reaches
CLEAR_LEAD = 0.5  # or the most evidence that a convincing pose leaves to its rivals, as a share of its own
MARGIN = 1.1  # how much more evidence a pose needs than one from an earlier search
MOST_TURN = 75  # degrees
AGAINST_HEADERS = 1.3  # the margin of a pose that turns further
SLAB_SIDE = 40  # in place of SIDE, to compare a slab's levels by the organs inside its outline
LEVELS = 8  # that a slab is fitted at
CUT_OUT = 0.7  # the most that a cut-out's volume is of the other image's foreground


class Pose(NamedTuple):
    pair: Pair  # rigidly aligned, and with a mask for an image that is a cut-out
    agreement: Agreement
    rival: float | None = None  # the best quite different pose's evidence over this one's, if any was looked for

    @property
    def is_convincing(self) -> bool:
        return self.agreement.quality >= CONVINCING or (self.rival is not None and self.rival < CLEAR_LEAD)


def find_pose(pair: Pair) -> Pose:
    """At any distance and angle from `pair`'s own alignment."""
    best = _search(pair)
    for masked in _as_cut_outs(pair):
        if (other := _search(masked)).agreement.quality > best.agreement.quality:
            best = other
    return best


def _search(pair: Pair) -> Pose:
    normal, levels = slab_normal(pair), LevelPair.of(pair, typical_side(pair) / SIDE, CPU)
    judge = Judge(pair, SIDE if normal is None else SLAB_SIDE)

    def fitted(start: Pair) -> Pose:
        rigid = fit_linear(start, levels, rigid=True)
        # Judged after a few affine steps, as a head fits a larger one about as badly whichever way it faces.
        return Pose(rigid, judge(fit_linear(rigid, levels, rigid=False, steps=8)))

    def merit(pose: Pose) -> float:
        return pose.agreement.evidence / (AGAINST_HEADERS / MARGIN if defies_headers(pose.pair) else 1)

    tried = [fitted(start) for start in (pair, *([] if normal is None else likely_levels(pair, normal, LEVELS)))]
    best = max(tried, key=merit)
    # A 3D slab shows too little to overrule its header by any but a right angle, and the last search is slow.
    for rotations, count in SEARCHES[:-1] if normal is not None and len(normal) == 3 else SEARCHES:
        for start in likely_poses(pair, rotations(len(pair.fixed.grid.shape)), count):
            tried.append(fitted(start))
        leader = max(tried, key=merit)
        best = leader if merit(leader) > MARGIN * merit(best) else best
        rivals = [pose for pose in tried if angle_between(pose.pair.linear, best.pair.linear) > DISTINCT]
        if rivals and rotations is not nearby_rotations:
            best = best._replace(rival=max(map(merit, rivals)) / max(merit(best), 1))
        if best.is_convincing and _is_oriented(pair):
            break
    return best


def defies_headers(pair: Pair) -> bool:
    """Whether the alignment turns further than people lie apart in scanners."""
    return _is_oriented(pair) and angle_between(np.eye(3), pair.linear) > MOST_TURN


def _is_oriented(pair: Pair) -> bool:
    """A picture has no header, and a section may lie any way round on its slide."""
    return not any(isinstance(scan.grid, PictureGrid) for scan in (pair.fixed, pair.moving))


def _as_cut_outs(pair: Pair) -> Iterator[Pair]:
    """The pair with a mask on an image that may be a part of the other on a blank background, like a stripped brain.

    Without one, the part's outline is drawn to that of the whole.
    """
    for role, scan, other in (("fixed", pair.fixed, pair.moving), ("moving", pair.moving, pair.fixed)):
        kept = scan.values[0] != scan.values[0].flat[0]
        whole = np.count_nonzero(other.scaled > BACKGROUND) * other.grid.spacing.prod()
        if scan.mask is None and kept.mean() < CUT_OUT and kept.sum() * scan.grid.spacing.prod() < CUT_OUT * whole:
            mask = ndimage.binary_erosion(ndimage.binary_fill_holes(kept), border_value=1)
            if mask.any():
                yield replace(pair, **{role: replace(scan, mask=mask)})  # type: ignore[arg-type]
