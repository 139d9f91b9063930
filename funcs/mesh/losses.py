"""SAT-HMR's losses. Every term is a sum, which the engine divides by a count over the whole global batch."""

import math

import torch
from roma import rotmat_to_rotvec
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from data.mesh.batches import Batch
from engines import Summed
from funcs.mesh.matching import Pairs, assign, matching_costs
from funcs.mesh.settings import MeshSettings
from models.devices import constant, sent
from models.mesh.architecture import CELL, GROUP
from models.mesh.body import Body
from models.mesh.boxes import generalised_iou
from models.mesh.camera import NEAREST_DEPTH, centred_intrinsics, focal_length, project
from models.mesh.denoising import Denoising, NoisyQueries, noisy_queries
from models.mesh.encoder import inside_grid
from models.mesh.network import Prediction
from models.mesh.rotations import six_to_matrix

SHAPE_WEIGHTS = (2.56, 1.28, 0.64, 0.64, *[0.32] * 6)
NEEDS_3D = ("poses", "betas", "j3ds", "depths")


def focal_loss(logits: Tensor, positive: Tensor) -> Tensor:
    """Per element, with α = 0.25 and γ = 2 (Lin et al., ICCV 2017)."""
    signed = torch.where(positive, logits, -logits)
    return torch.where(positive, -0.25, -0.75) * (-signed).sigmoid() ** 2 * functional.logsigmoid(signed)


def axis_angle_distance(predicted: Tensor, truth: Tensor) -> Tensor:
    """Mean L1 per joint. A turn by θ is also one by θ - 2π; taking the nearer of the two removes the jump at π."""
    other_way = predicted * (1 - 2 * math.pi / predicted.norm(dim=-1, keepdim=True).clamp(min=1e-3))
    return torch.minimum((predicted - truth).abs().mean(-1), (other_way - truth).abs().mean(-1))


def _cells(batch: Batch) -> Tensor:
    return inside_grid(batch.image_sizes, GROUP, CELL, *batch.scale_map.shape[1:3])


def loss_counts(batch: Batch) -> dict[str, float]:
    return {
        "images": len(batch.images),
        "people": len(batch.people),
        "people_3d": int(batch.has_3d.sum()),
        "cells": int(_cells(batch).sum()),
        "person_cells": int(batch.scale_map[..., 0].sum()),
    }


def denoising_queries(batch: Batch, settings: Denoising) -> NoisyQueries | None:
    if not settings.groups or not len(batch.people):
        return None
    parameters = torch.cat([batch.people.poses.flatten(1), batch.people.shapes], 1)
    boxes, parameters, present = (
        pad_sequence(list(values.split(batch.people_per_image)), batch_first=True)
        for values in (batch.boxes, parameters, torch.ones_like(batch.has_3d))
    )
    return noisy_queries(boxes, parameters, present, settings)


def _denoising_pairs(noisy: NoisyQueries, batch: Batch, layers: int, ordinary: int) -> Pairs:
    """The positive copies. Where they lie follows from the counts of people, which the host knows."""
    counts, most = torch.tensor(batch.people_per_image), max(batch.people_per_image)
    in_group = torch.arange(len(noisy.person)) % (2 * most)
    layer, image, slot = (in_group < counts[:, None]).expand(layers, -1, -1).nonzero().unbind(1)
    people = (counts.cumsum(0) - counts)[image] + in_group[slot]
    return Pairs(*sent(torch.stack([layer, ordinary + slot, people]), noisy.person.device))


def _pair_errors(
    prediction: Prediction, batch: Batch, pairs: Pairs, body: Body, settings: MeshSettings
) -> dict[str, Tensor]:
    """Each per-person term, one value a pair. Only these queries are skinned, and only at their 21 landmarks."""
    owners, truth, size = batch.owners[pairs.people], batch.people[pairs.people], settings.model.input_size
    _, images, queries = prediction.logits.shape
    rows = (pairs.layers * images + owners) * queries + pairs.queries
    boxes, poses, shapes, translations = (
        values.flatten(0, 2).index_select(0, rows)
        for values in (prediction.boxes, prediction.poses, prediction.shapes, prediction.translations)
    )
    rotations = six_to_matrix(poses)
    joints = body.joints(rotations, shapes)
    placed = (joints.detach() if settings.detach_j3ds else joints) + translations[:, None]
    pixels = project(placed, centred_intrinsics(batch.image_sizes, focal_length(size))[owners])
    in_frame, true_boxes = batch.in_frame[pairs.people], batch.boxes[pairs.people]
    # Depth over focal length is what an image shows, so the assumed camera's depth is converted to the true one's.
    nearness = focal_length(size) / truth.intrinsics[:, 0, 0] / placed[:, 0, 2].clamp(min=NEAREST_DEPTH)
    errors = {
        "boxes": (boxes - true_boxes).abs().sum(1),
        "giou": 1 - generalised_iou(boxes, true_boxes),
        "poses": axis_angle_distance(rotmat_to_rotvec(rotations), truth.poses).mean(1),
        "betas": ((shapes - truth.shapes).abs() * constant(SHAPE_WEIGHTS, shapes.device, shapes.dtype)).mean(1),
        "j3ds": (joints - joints[:, :1] - truth.joints + truth.joints[:, :1]).abs().mean((1, 2)),
        "j2ds": ((pixels - truth.joint_pixels()).abs().mean(2) * in_frame).sum(1) / in_frame.sum(1).clamp(min=1) / size,
        "depths": (nearness - 1 / truth.joints[:, 0, 2].clamp(min=NEAREST_DEPTH)).abs(),
    }
    return errors | {name: errors[name] * batch.has_3d[pairs.people] for name in NEEDS_3D}


def _map_terms(logits: Tensor, batch: Batch) -> dict[str, Summed]:
    person = batch.scale_map[..., 0] > 0
    known = _cells(batch) & (person | batch.all_labelled[:, None, None])
    scale_errors = (logits[..., 1].sigmoid() - batch.scale_map[..., 1]).abs()
    return {
        "map_confs": Summed((focal_loss(logits[..., 0], person) * known).sum(), "cells"),
        "map_scales": Summed((scale_errors * person).sum(), "person_cells"),
    }


def mesh_losses(
    prediction: Prediction, noisy: NoisyQueries | None, batch: Batch, body: Body, settings: MeshSettings
) -> dict[str, Summed]:
    """Weighted terms, each summed over the decoder's layers. Those of the denoising queries end in `_dn`."""
    queries, groups = settings.model.queries, settings.denoising.groups
    costs = matching_costs(prediction, batch, body, settings.matching, queries, settings.model.input_size)
    pairs = assign(costs, batch.people_per_image)
    matches = len(pairs.people)

    logits, noisy_logits = prediction.logits[..., :queries], prediction.logits[..., queries:]
    matched = torch.zeros_like(logits, dtype=torch.bool)
    matched[pairs.layers, batch.owners[pairs.people], pairs.queries] = matched.new_ones(())
    known = matched | batch.all_labelled[:, None]  # where people go unlabelled, a spare query may have found one
    terms = {"confs": Summed((focal_loss(logits, matched) * known).sum() / queries, "images")}
    if noisy is not None:
        noisy_pairs = _denoising_pairs(noisy, batch, len(logits), queries)
        pairs = Pairs(*map(torch.cat, zip(pairs, noisy_pairs, strict=True)))
    if groups:
        focal = noisy_logits if noisy is None else focal_loss(noisy_logits, noisy.positive) * noisy.present
        terms["confs_dn"] = Summed(focal.sum() / (2 * groups) / groups, "people")  # 2 × groups copies a person

    for name, errors in _pair_errors(prediction, batch, pairs, body, settings).items():
        per = "people_3d" if name in NEEDS_3D else "people"
        terms[name] = Summed(errors[:matches].sum(), per)
        if groups:
            terms[f"{name}_dn"] = Summed(errors[matches:].sum() / groups, per)
    if prediction.encoding.map_logits is not None:
        terms |= _map_terms(prediction.encoding.map_logits, batch)
    weights = vars(settings.loss)
    return {name: Summed(weights[name.removesuffix("_dn")] * total, per) for name, (total, per) in terms.items()}
