"""The negative log of the blended probability of the true class."""

import torch
from torch import Tensor

from data.fusion.batch_files import UNLABELLED, Views
from models.fusion.blending import PROBABILITY_FLOOR


def scored_points(views: Views) -> Tensor:
    """(N,) true where a point has both a label and a view."""
    return (views.target != UNLABELLED) & views.mask.any(1)


def summed_loss(log_weights: Tensor, views: Views) -> Tensor:
    """Over the scored points. Blending in log space keeps the gradient of the worst errors, which a clamp would cut."""
    scored = scored_points(views)
    classes = torch.where(scored, views.target, 0)[:, None, None].expand(*views.mask.shape, 1)
    of_target = torch.where(views.mask, views.probs.gather(2, classes).squeeze(2).float(), 1)
    log_blend = (log_weights + of_target.clamp(min=PROBABILITY_FLOOR).log()).logsumexp(1)
    return torch.where(scored, -log_blend, 0).sum()
