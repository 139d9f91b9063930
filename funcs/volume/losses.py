"""Cross-entropy, Dice and squared error, with deep supervision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

_DICE_EPSILON = 1e-5
_PROBABILITY_MARGIN = 1e-6


@dataclass
class LossSettings:
    cross_entropy: float = 1.0  # each term's weight; 0 switches it off
    dice: float = 1.0
    mse: float = 1.0
    pooled_dice: bool = False  # one Dice per micro-batch: steadier when small patches miss classes
    deep_supervision: bool = True
    class_weights: list[float] = field(default_factory=list)  # background first, then by rising label id

    def __post_init__(self) -> None:
        terms = (self.cross_entropy, self.dice, self.mse)
        if min(terms) < 0 or not sum(terms) > 0:
            raise ValueError("task.loss.cross_entropy, dice and mse must be 0 or more, and one of them above 0.")
        if self.class_weights and (min(self.class_weights) < 0 or not sum(self.class_weights[1:]) > 0):
            raise ValueError("task.loss.class_weights must be 0 or more, and above 0 for some foreground class.")


def supervise(
    heads: Sequence[Tensor], target: Tensor, terms: Callable[[Tensor, Tensor], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """Sum `terms` over the heads, finest first. Head k weighs 2^-k, normalised, and sees every n-th target voxel."""
    total_weight = sum(0.5**level for level in range(len(heads)))
    losses: dict[str, Tensor] = {}
    for level, logits in enumerate(heads):
        z, y, x = (full // side for full, side in zip(target.shape[-3:], logits.shape[-3:], strict=True))
        for name, value in terms(logits.float(), target[..., ::z, ::y, ::x]).items():
            losses[name] = losses.get(name, 0) + value * (0.5**level / total_weight)
    return losses


def label_terms(logits: Tensor, classes: Tensor, settings: LossSettings) -> dict[str, Tensor]:
    """For (B, C, Z, Y, X) logits and (B, Z, Y, X) class indices. No one-hot map is built."""
    logits, classes = logits.flatten(2).contiguous(), classes.flatten(1).long()
    weights = logits.new_tensor(settings.class_weights or [1.0] * logits.shape[1])
    voxel_weights = (weights / weights.mean())[classes] if settings.class_weights else 1.0
    log_probabilities = logits.log_softmax(1)
    probabilities = log_probabilities.exp().clamp(_PROBABILITY_MARGIN, 1 - _PROBABILITY_MARGIN)
    log_true = log_probabilities.gather(1, classes[:, None])[:, 0]
    true = log_true.exp().clamp(_PROBABILITY_MARGIN, 1 - _PROBABILITY_MARGIN)

    terms = {}
    if settings.cross_entropy:
        # From the unclamped logarithm, so that a confidently wrong voxel still has a gradient.
        terms["cross_entropy"] = -settings.cross_entropy * (voxel_weights * log_true).mean()
    if settings.dice:
        empty = logits.new_zeros(logits.shape[:2])
        overlap = empty.scatter_add(1, classes, true)
        sizes = probabilities.sum(2) + empty.scatter_add(1, classes, torch.ones_like(true))
        if settings.pooled_dice:
            overlap, sizes = overlap.sum(0, keepdim=True), sizes.sum(0, keepdim=True)
        dice = ((2 * overlap + _DICE_EPSILON) / (sizes + _DICE_EPSILON)).mean(0)
        terms["dice"] = settings.dice * (1 - (dice * weights)[1:].sum() / weights[1:].sum())
    if settings.mse:
        terms["mse"] = settings.mse * (voxel_weights * (probabilities.square().sum(1) - 2 * true + 1)).mean()
    return terms


def image_terms(prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
    return {"mse": (prediction - target).square().mean()}
