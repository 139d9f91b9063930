"""Scores of one transform, as the Learn2Reg challenge defines them (Hering et al., 2023)."""

from typing import Any

import numpy as np
from scipy import ndimage
from torch import Tensor

from data.deform.grids import to_world
from data.deform.pairs import Pair
from data.deform.transforms import Transform
from data.formats.scans import Volume
from funcs.overlap import dice_scores, hd95_scores
from models.deform.fields import axis_lengths, central_gradient, determinant

RIM = 2  # voxels left out of the Jacobian's statistics
LOG_OFFSET = 3  # Learn2Reg's evaluation adds it before the logarithm; kept so that figures compare


def jacobian(field: Tensor) -> Tensor:
    """The determinant at each voxel of a (D, *S) field in voxels."""
    return determinant(central_gradient(field[None]))[0]


def field_scores(field: Tensor, scale: float = 1.0) -> dict[str, float]:
    """`folding` is the share of voxels that fold, and `movement` the mean displacement as a share of the side.

    `scale` is the determinant of an affine map that follows the field.
    """
    if not field.any():
        return {"sdlogj": 0.0, "folding": 0.0, "movement": 0.0}
    inner = jacobian(field)[tuple(slice(RIM, -RIM) if side > 2 * RIM else slice(None) for side in field.shape[1:])]
    return {
        "sdlogj": float((scale * inner.double() + LOG_OFFSET).clamp(1e-9, 1e9).log().std(correction=0)),
        "folding": float((inner <= 0).double().mean()),
        "movement": float((field / axis_lengths(field[None])[0]).square().sum(0).sqrt().mean()),
    }


def pair_scores(pair: Pair, transform: Transform) -> dict[str, float]:
    """Whatever the pair's files allow. HD95 is in fixed voxels, and the landmark error in millimetres."""
    fixed, moving = pair.fixed, pair.moving
    warped = transform.warp_image(moving.scaled[None])[0]
    scores = {"mse": float(np.square(warped - fixed.scaled).mean())}
    if by_label := label_scores(pair, transform):
        scores["dice"], scores["hd95"] = np.mean(list(by_label.values()), axis=0).tolist()
    if fixed.points is not None and moving.points is not None:
        known = ~np.isnan(fixed.points[:, 0])
        carried = transform.points_to_moving(fixed.points[known])
        errors = to_world(moving.grid, carried) - to_world(moving.grid, moving.points[known])
        scores["landmark_error"] = float(np.linalg.norm(errors, axis=1).mean())
    return scores | field_scores(transform.field, transform.scale)


def label_scores(pair: Pair, transform: Transform) -> dict[int, tuple[float, float]]:
    """Dice and HD95 of each label that both images have, measured in its own box: a head has over a hundred."""
    if pair.fixed.labels is None or pair.moving.labels is None or pair.moving.stored_labels is None:
        return {}
    if not (ids := [int(label) for label in np.intersect1d(pair.fixed.labels, pair.moving.labels) if label]):
        return {}
    truth, warped = pair.fixed.labels, transform.warp_stored(pair.moving.stored_labels)
    numbered = (np.where(np.isin(labels, ids), np.searchsorted(ids, labels) + 1, 0) for labels in (truth, warped))
    scores = {}
    for label, *boxes in zip(ids, *(ndimage.find_objects(labels, len(ids)) for labels in numbered), strict=True):
        if None in boxes:  # a label that was warped away must not improve the mean: it counts as the image's diagonal
            scores[label] = 0.0, float(np.linalg.norm(truth.shape))
            continue
        box = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(*boxes, strict=True))
        both = truth[box], warped[box], [label]
        scores[label] = float(dice_scores(*both)[0]), float(hd95_scores(*both)[0])
    return scores


def label_sizes(before: Volume, after: Volume) -> dict[str, dict[str, Any]]:
    """By label id: in millilitres, or for 2D images in the square of their unit."""
    sizes: dict[str, dict[str, Any]] = {}
    for when, labels in (("before", before), ("after", after)):
        grid = labels.grid
        voxel = grid.voxel_ml if len(grid.shape) == 3 else float(np.linalg.norm(np.cross(*grid.affine[:3, :2].T)))
        for label, count in zip(*np.unique(labels.array[labels.array > 0], return_counts=True), strict=True):
            named = {"name": before.names[label]} if label in before.names else {}
            sizes.setdefault(str(label), named | {"before": 0.0, "after": 0.0})[when] = float(count * voxel)
    return sizes


def staged_scores(pair: Pair, stages: dict[str, Transform]) -> dict[str, float]:
    """The final scores under plain names, beside those of the earlier stages: `dice`, `network_dice` ..."""
    known: dict[tuple[int, int], dict[str, float]] = {}  # a stage that changed nothing repeats the one before
    scores: dict[str, float] = {}
    for stage, transform in reversed(stages.items()):
        if (key := (id(transform.field), id(transform.shift))) not in known:
            known[key] = pair_scores(pair, transform)
        prefix = "" if stage == "final" else f"{stage}_"
        scores |= {prefix + name: value for name, value in known[key].items()}
    return {name: value for name, value in scores.items() if name not in ("unregistered_movement", "affine_movement")}
