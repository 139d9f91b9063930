"""A body's standing height, and the shape that gives it another. A picture alone cannot tell size from distance."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from models.mesh.body import Body
from models.mesh.fit import Placed
from models.mesh.keypoints import BODY_JOINTS, FACE

CHILDS_HEAD = 1.15  # a face's keypoints over the fitted adult's; a keypoint model gives adults about 0.65 to 1
CHILD_SCORE = 0.45  # the most that such a person scores, which makes them unsure


def heights(body: Body, shapes: Tensor) -> Tensor:
    """(N,) metres, from sole to crown."""
    low, high = (body.template[:, 1] + shapes @ body.shape_directions[..., 1]).aminmax(dim=1)
    return high - low


def has_childs_head(body: Body, placed: Placed, rays: np.ndarray, confidences: np.ndarray) -> np.ndarray:
    """(N,) bool: the face that was seen is too large for the adult who was fitted. Only small children's are."""
    face = (body.joints(placed.rotations, placed.shapes)[:, BODY_JOINTS[FACE]] + placed.translations[:, None]).numpy()
    seen, fitted = (points.var(1).sum(1) for points in (rays[:, FACE], face[..., :2] / face[..., 2:].clip(0.05)))
    return (seen > CHILDS_HEAD**2 * fitted) & (confidences[:, FACE].min(1) > 0.7)


def with_height(body: Body, placed: Placed, metres: float) -> Placed:
    """As tall as that, and as much nearer or farther, so that they look about the same.

    Shapes move along the direction that is most like scaling. A small body thus gets a child's larger head.
    """
    directions = body.shape_directions.flatten(1).double()
    mean = torch.linalg.solve(directions @ directions.T, directions @ body.template.flatten().double()).float()
    shapes, before = placed.shapes, heights(body, placed.shapes)[:, None]
    for _ in range(4):
        shapes = shapes + (metres - heights(body, shapes)[:, None]) / before * (mean + placed.shapes)
    roots = (placed.translations + body.shaped_joints(placed.shapes)[:, 0]) * metres / before
    return replace(placed, shapes=shapes, translations=roots - body.shaped_joints(shapes)[:, 0])
