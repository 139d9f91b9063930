"""The negative log of the blended probability of the true class."""

from collections.abc import Sequence

import torch
from torch import Tensor

from data.fusion.batch_files import UNLABELLED, Views
from models.fusion.blending import PROBABILITY_FLOOR


def scored_points(views: Views) -> Tensor:
    """(N,) true where a point has both a label and a view."""
    return (views.target != UNLABELLED) & views.mask.any(1)


def summed_loss(log_weights: Tensor, views: Views, class_weights: Tensor | None = None) -> Tensor:
    """Over the scored points. Blending in log space keeps the gradient of the worst errors, which a clamp would cut."""
    scored = scored_points(views)
    classes = torch.where(scored, views.target, 0)[:, None, None].expand(*views.mask.shape, 1)
    of_target = torch.where(views.mask, views.probs.gather(2, classes).squeeze(2).float(), 1)
    log_blend = (log_weights + of_target.clamp(min=PROBABILITY_FLOOR).log()).logsumexp(1)
    losses = torch.where(scored, -log_blend, 0)
    return (losses if class_weights is None else losses * class_weights[classes[:, 0, 0]]).sum()


def balancing_weights(class_counts: Sequence[int], power: float) -> Tensor:
    """Each class's frequency to the minus `power`, scaled to a mean of 1 over the counted points."""
    counts = torch.tensor(class_counts, dtype=torch.float64)
    weights = counts.clamp(min=1) ** -power
    return (weights * counts.sum() / (weights @ counts)).float()
