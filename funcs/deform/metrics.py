"""Scores of one transform, as the Learn2Reg challenge defines them (Hering et al., 2023)."""

import numpy as np
from torch import Tensor

from data.deform.grids import to_world
from data.deform.pairs import Pair
from data.deform.transforms import Transform
from funcs.overlap import dice_scores, hd95_scores
from models.deform.fields import axis_lengths, central_gradient, determinant

RIM = 2  # voxels left out of the Jacobian's statistics
LOG_OFFSET = 3  # Learn2Reg's evaluation adds it before the logarithm; kept so that figures compare


def jacobian(field: Tensor) -> Tensor:
    """The determinant at each voxel of a (D, *S) field in voxels."""
    return determinant(central_gradient(field[None]))[0]


def field_scores(field: Tensor) -> dict[str, float]:
    """`folding` is the share of voxels that fold, and `movement` the mean displacement as a share of the side."""
    inner = jacobian(field)[tuple(slice(RIM, -RIM) if side > 2 * RIM else slice(None) for side in field.shape[1:])]
    return {
        "sdlogj": float((inner.double() + LOG_OFFSET).clamp(1e-9, 1e9).log().std(correction=0)),
        "folding": float((inner <= 0).double().mean()),
        "movement": float((field / axis_lengths(field[None])[0]).square().sum(0).sqrt().mean()),
    }


def pair_scores(pair: Pair, transform: Transform) -> dict[str, float]:
    """Whatever the pair's files allow. HD95 is in fixed voxels, and the landmark error in millimetres."""
    fixed, moving = pair.fixed, pair.moving
    warped = transform.warp_image(moving.scaled[None])[0]
    scores = {"mse": float(np.square(warped - fixed.scaled).mean())}
    if fixed.labels is not None and moving.labels is not None and (ids := shared_labels(pair)):
        labels = transform.warp_labels(moving.labels)
        scores["dice"] = float(dice_scores(fixed.labels, labels, ids).mean())
        # A label that was warped away must not improve the mean: it counts as the image's diagonal.
        distances = np.nan_to_num(hd95_scores(fixed.labels, labels, ids), nan=float(np.linalg.norm(labels.shape)))
        scores["hd95"] = float(distances.mean())
    if fixed.points is not None and moving.points is not None:
        errors = to_world(moving.grid, transform.points_to_moving(fixed.points)) - to_world(moving.grid, moving.points)
        scores["landmark_error"] = float(np.linalg.norm(errors, axis=1).mean())
    return scores | field_scores(transform.field)


def shared_labels(pair: Pair) -> list[int]:
    """The foreground ids that both images have."""
    if pair.fixed.labels is None or pair.moving.labels is None:
        return []
    return [int(label) for label in np.intersect1d(pair.fixed.labels, pair.moving.labels) if label]


def staged_scores(pair: Pair, stages: dict[str, Transform]) -> dict[str, float]:
    """The final scores under plain names, beside those of the earlier stages: `dice`, `network_dice` ..."""
    by_field: dict[int, dict[str, float]] = {}  # a stage that was left out repeats the one before
    scores: dict[str, float] = {}
    for stage in ("final", "network", "unregistered"):
        transform = stages[stage]
        if id(transform.field) not in by_field:
            by_field[id(transform.field)] = pair_scores(pair, transform)
        prefix = "" if stage == "final" else f"{stage}_"
        scores |= {prefix + name: value for name, value in by_field[id(transform.field)].items()}
    del scores["unregistered_movement"]
    return scores
