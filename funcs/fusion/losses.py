"""The negative log of the blended probability of the true class."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from data.fusion.batch_files import UNLABELLED, Views
from models.fusion.blending import PROBABILITY_FLOOR


def scored_points(views: Views) -> Tensor:
    """(N,) true where a point has both a label and a view."""
    return (views.target != UNLABELLED) & views.mask.any(1)


def summed_loss(log_weights: Tensor, views: Views, power: float = 1.0, class_weights: Tensor | None = None) -> Tensor:
    """Over the scored points, of the blend raised to `power` and normalised.

    At power 1, hedging with a doubtful view pays even where it changes the predicted class for the worse; a higher
    power brings the loss closer to the error rate. Blending in log space keeps the gradient of the worst errors, which
    a clamp would cut.
    """
    log_probs = torch.where(views.mask[..., None], views.probs.float(), 1).clamp(min=PROBABILITY_FLOOR).log()
    log_blend = (log_weights[..., None] + log_probs).logsumexp(1)  # (N, C)
    target = torch.where(scored_points(views), views.target, UNLABELLED)
    return F.cross_entropy(power * log_blend, target, class_weights, ignore_index=UNLABELLED, reduction="sum")


def balancing_weights(class_counts: Sequence[int], power: float) -> Tensor:
    """Each class's frequency to the minus `power`, scaled to a mean of 1 over the counted points."""
    counts = torch.tensor(class_counts, dtype=torch.float64)
    weights = counts.clamp(min=1) ** -power
    return (weights * counts.sum() / (weights @ counts)).float()
