"""Loss terms. Each is computed in float32 and returns one value per sample; fields are in fractions of the side."""

import torch
from torch import Tensor
from torch.nn import functional as F

from models.deform.fields import axis_lengths, determinant, forward_gradient, pooled, pull, region, window_mean

GRADIENT_ALLOWANCE = 0.0128  # voxels per voxel that cost nothing
MAX_CENTRE_SHIFT = 0.7


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (weights * values).flatten(1).sum(1) / (weights.flatten(1).sum(1) + 1e-8)


def inverse_errors(prediction: Tensor, step: Tensor, weights: Tensor, softening: float = 0.0) -> tuple[Tensor, Tensor]:
    """How far `prediction` is from undoing `step`: the cosine (best -1) and the relative squared distance (best 0).

    Both divide by the step's length, so the few voxels that hardly move dominate the gradient and hold predictions
    near zero. `softening` adds that share of the sample's mean square to the squared lengths.
    """
    moved = pull(prediction, step, padding="border")
    step_square = step.square().sum(1, keepdim=True)
    floor = softening * step_square.mean(list(range(1, step.ndim)), keepdim=True)
    lengths = ((moved.square().sum(1, keepdim=True) + floor) * (step_square + floor) + 1e-16).sqrt()
    angle = (moved * step).sum(1, keepdim=True) / lengths
    distance = (moved + step).square().sum(1, keepdim=True) / (step_square + floor + 1e-7)
    return weighted_mean(angle, weights), weighted_mean(distance, weights)


def fold_penalty(gradient: Tensor, margin: float = 0.0) -> Tensor:
    """The mean shortfall of the Jacobian determinant below `margin`, from a (B,D,D,*S) gradient in voxels."""
    return F.relu(margin - determinant(gradient)).flatten(1).mean(1)


def range_penalty(field: Tensor, reach: float) -> Tensor:
    """Penalises faces that look more than `reach` beyond the image, and a centre that leaves it."""
    dims = field.shape[1]
    faces = [
        F.relu(sign * field[:, axis].select(1 + axis, face) - reach).flatten(1).mean(1)
        for axis in range(dims)
        for sign, face in ((-1, 0), (1, -1))
    ]
    centre = region(field, (side // 2 for side in field.shape[2:]))
    return torch.stack(faces).sum(0) / dims + F.relu(centre.abs() - MAX_CENTRE_SHIFT).mean(1)


def regulariser(field: Tensor, reach: float, fold_weight: float = 2.0) -> Tensor:
    gradient = forward_gradient(field * axis_lengths(field))
    roughness = F.relu(gradient.abs() - GRADIENT_ALLOWANCE).flatten(1).mean(1)
    # Gradients in voxels over 128 equal DRDM's gradients in fractions at its 128³, and mean the same at every size.
    return (roughness + fold_weight * fold_penalty(gradient)) / 128 + 1000 * range_penalty(field, reach)


class LocalCorrelation:
    """Squared correlation with `fixed` in a window around each voxel. Keeps the statistics of `fixed`."""

    def __init__(self, fixed: Tensor, window: int) -> None:
        self.fixed, self.window = fixed, window
        self.mean, mean_square = window_mean(torch.cat([fixed, fixed.square()], dim=1), window).chunk(2, dim=1)
        self.variance = (mean_square - self.mean.square()).clamp(min=0)

    def __call__(self, moved: Tensor) -> Tensor:
        moments = window_mean(torch.cat([moved, moved.square(), moved * self.fixed], dim=1), self.window)
        mean, mean_square, mean_product = moments.chunk(3, dim=1)
        variance = (mean_square - mean.square()).clamp(min=0)
        return ((mean_product - mean * self.mean).square() / (variance * self.variance + 1e-8)).clamp(max=1)


def multiscale_lncc(moved: Tensor, fixed: Tensor, weights: Tensor, window: int) -> Tensor:
    """Best -1. Averages over pooling by 1, 2 and 4, without the pooled scales that are smaller than the window."""
    scores = []
    for factor in (1, 2, 4):
        if factor == 1 or min(moved.shape[2:]) // factor >= window:
            a, b, w = (pooled(x, factor) if factor > 1 else x for x in (moved, fixed, weights))
            scores.append(weighted_mean(LocalCorrelation(b, window)(a), w))
    return -torch.stack(scores).mean(0)


def info_nce(embeddings: Tensor, texts: Tensor, temperature: float, present: Tensor | None = None) -> Tensor:
    """Symmetric InfoNCE (van den Oord et al., 2018). Samples with the same text count as each other's positives.

    A sample that is not `present` is compared with itself alone, so it costs nothing and is no other's negative.
    """
    with torch.autocast(embeddings.device.type, enabled=False):
        logits = F.normalize(embeddings.float()) @ F.normalize(texts).T / temperature
    same = (texts[:, None] == texts[None]).all(2).float()
    if present is not None:
        compared = (present[:, None] & present) | torch.eye(len(present), dtype=torch.bool, device=present.device)
        logits, same = logits.masked_fill(~compared, -1e9), same * compared
    targets = same / same.sum(1, keepdim=True)
    return (
        F.cross_entropy(logits, targets, reduction="none") + F.cross_entropy(logits.T, targets, reduction="none")
    ) / 2
