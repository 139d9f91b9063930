"""Segmentation losses, computed in float32.

Targets are train ids, of which 0 is ignored. Given `repeats` (N,), each row counts that many times.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from engines import Summed
from models.lidar.sorting import stable_order


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float = 0.0, repeats: Tensor | None = None) -> Tensor:
    """Summed over labelled items. The target is (1 - smoothing) * one-hot + smoothing / outputs."""
    losses = F.cross_entropy(logits.float(), targets, ignore_index=0, reduction="none", label_smoothing=smoothing)
    return (losses if repeats is None else losses * repeats).sum()


def lovasz(probabilities: Tensor, targets: Tensor, repeats: Tensor | None = None) -> Tensor:
    """Lovász-softmax (Berman, Triki and Blaschko, 2018) of (N, C) rows, averaged over the classes present."""
    labelled = targets.nonzero().squeeze(1)
    targets = targets[labelled]
    present = targets.unique()
    truth = targets == present[:, None]  # (present, labelled)
    errors = (truth.float() - probabilities.index_select(0, labelled).T.index_select(0, present)).abs()
    with torch.no_grad():
        order = stable_order(-errors.float().view(torch.int32))  # descending: floats of one sign order as their bits do
        sizes = torch.ones_like(order) if repeats is None else repeats[labelled].expand_as(order).gather(1, order)
        found, rank = (truth.gather(1, order) * sizes).cumsum(dim=1), sizes.cumsum(dim=1)
        total = found[:, -1:]
        jaccard = rank / (total + rank - found)  # the loss if the worst `rank` rows were all wrong
        weights = torch.empty_like(errors).scatter_(1, order, jaccard - F.pad(jaccard, (1, 0))[:, :-1])
    return (errors * weights).sum() / max(len(present), 1)


def dice(probabilities: Tensor, truth: Tensor) -> Tensor:
    """1 - Dice of (B, C, H, W) maps, pooled over the batch and averaged over the classes present."""
    overlap, size = (probabilities * truth).sum((0, 2, 3)), truth.sum((0, 2, 3))
    losses, present = 1 - 2 * overlap / (probabilities.sum((0, 2, 3)) + size).clamp(min=1), size > 0
    return (losses * present).sum() / present.sum().clamp(min=1)


def boundary(probabilities: Tensor, truth: Tensor, labelled: Tensor) -> Tensor:
    """1 - F1 of the classes' outlines (Bokhovkin and Burnaev, 2019). Only an edge between labelled pixels is one."""

    def outline(maps: Tensor) -> Tensor:
        outside = labelled - maps
        return (F.max_pool2d(outside, 3, stride=1, padding=1) - outside) * labelled

    return dice(outline(probabilities), outline(truth))  # the F1 of two soft masks is their Dice


def cell_losses(
    logits: Tensor, targets: Tensor, smoothing: float, repeats: Tensor | None = None
) -> dict[str, Tensor | Summed]:
    """For (M, C) logits of voxels or cylindrical cells."""
    return {
        "cross_entropy": Summed(cross_entropy(logits, targets, smoothing, repeats), "cells"),
        "lovasz": lovasz(logits.float().softmax(dim=1), targets, repeats),
    }


def range_losses(heads: list[Tensor], targets: Tensor, smoothing: float) -> dict[str, Tensor | Summed]:
    """CENet's loss over its (B, C, H, W) heads, the main one first."""
    labelled = (targets > 0)[:, None].float()
    truth = F.one_hot(targets, heads[0].shape[1]).permute(0, 3, 1, 2) * labelled
    terms = []
    for logits in heads:
        probabilities = logits.float().softmax(dim=1) * labelled
        rows = probabilities.permute(0, 2, 3, 1).flatten(0, 2)
        head_terms = [
            cross_entropy(logits, targets, smoothing),
            dice(probabilities, truth),
            3 * lovasz(rows, targets.flatten()),
            boundary(probabilities, truth, labelled),
        ]
        terms.append(torch.stack(head_terms))
    totals = 1.25 * terms[0] + sum(terms[1:])
    return {"cross_entropy": Summed(totals[0], "cells"), "dice": totals[1], "lovasz": totals[2], "boundary": totals[3]}
