"""Hungarian matching of queries to true people, per image and decoder layer."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from data.mesh.batches import Batch
from funcs.mesh.settings import MatchingCosts
from models.devices import sent
from models.mesh.body import Body
from models.mesh.boxes import generalised_iou
from models.mesh.camera import centred_intrinsics, focal_length, project
from models.mesh.network import Prediction
from models.mesh.rotations import six_to_matrix

MATCHED_JOINTS = 22  # the skeleton without the hands


class Pairs(NamedTuple):
    """Index vectors: query `queries[i]` of layer `layers[i]` answers for `people[i]`, in that person's image."""

    layers: Tensor
    queries: Tensor
    people: Tensor


@torch.no_grad()
def matching_costs(
    prediction: Prediction, batch: Batch, body: Body, costs: MatchingCosts, queries: int, input_size: int
) -> Tensor:
    """(L, P, queries): each person against the ordinary queries of their own image."""
    logits, boxes, poses, shapes, translations = (
        values[:, :, :queries]
        for values in (
            prediction.logits,
            prediction.boxes,
            prediction.poses,
            prediction.shapes,
            prediction.translations,
        )
    )
    joints = body.skeleton(six_to_matrix(poses.flatten(0, 2)), shapes.flatten(0, 2))[1].unflatten(0, logits.shape)
    intrinsics = centred_intrinsics(batch.image_sizes, focal_length(input_size))
    pixels = project(joints[..., :MATCHED_JOINTS, :] + translations[..., None, :], intrinsics[:, None])
    misses = (pixels[:, batch.owners] - batch.people.joint_pixels()[:, None, :MATCHED_JOINTS]).abs().mean(-1)
    in_frame = batch.in_frame[:, None, :MATCHED_JOINTS]
    doubt = -0.25 * (1 - logits.sigmoid()) ** 2 * functional.logsigmoid(logits)
    boxes, true_boxes = boxes[:, batch.owners], batch.boxes[:, None]
    return (
        costs.confs * doubt[:, batch.owners]
        + costs.boxes * (boxes - true_boxes).abs().sum(-1)
        - costs.giou * generalised_iou(boxes, true_boxes)
        + costs.j2ds * (misses * in_frame).sum(-1) / in_frame.sum(-1).clamp(min=1) / input_size
    )


def assign(costs: Tensor, people_per_image: list[int]) -> Pairs:
    """The cheapest pairs. An image with more people than queries leaves some people out."""
    # A diverged forward must reach the engine as a non-finite loss, and not as SciPy's error.
    finite = costs.nan_to_num(1e9, 1e9, -1e9).cpu().numpy()
    found, first = [np.zeros((3, 0), np.int64)], 0
    for count in people_per_image:
        for layer in range(len(finite) if count else 0):
            people, queries = linear_sum_assignment(finite[layer, first : first + count])
            found.append(np.array([np.full_like(people, layer), queries, first + people]))
        first += count
    return Pairs(*sent(np.concatenate(found, 1), costs.device))
