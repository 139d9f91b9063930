"""Cross-entropy, Dice and squared error, with deep supervision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from engines.config import Amount
from models.devices import constant

_DICE_EPSILON = 1e-5
_PROBABILITY_MARGIN = 1e-6


@dataclass
class LossSettings:
    cross_entropy: Amount = 1.0  # each term's weight; 0 switches it off
    dice: Amount = 1.0
    mse: Amount = 0.0
    pooled_dice: bool = True  # one Dice per micro-batch: steadier when small patches miss classes
    deep_supervision: bool = True
    class_weights: list[Amount] = field(default_factory=list)  # background first, then by rising label id

    def __post_init__(self) -> None:
        if not (self.cross_entropy or self.dice or self.mse):
            raise ValueError("One of task.loss.cross_entropy, dice and mse must be above 0.")
        if self.class_weights and not any(self.class_weights[1:]):
            raise ValueError("task.loss.class_weights must be above 0 for some foreground class.")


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


def label_terms(
    logits: Tensor,
    classes: Tensor,
    settings: LossSettings,
    regions: Sequence[Sequence[int]] = (),
    ignores: bool = False,
) -> dict[str, Tensor]:
    """For (B, C, Z, Y, X) logits and (B, Z, Y, X) class indices. No one-hot map is built.

    With `regions`, sets of class indices, Dice is theirs: a region's probability is the sum of its classes'. With
    `ignores`, the index C marks voxels that do not count, and each sample's means are over its other voxels.
    """
    logits, classes, count = logits.flatten(2).contiguous(), classes.flatten(1).long(), logits.shape[1]
    class_weights = settings.class_weights or [1.0] * count
    weights = constant(class_weights, logits.device, logits.dtype)
    counted = (classes < count).to(logits.dtype) if ignores else None
    classes = classes.clamp(max=count - 1) if ignores else classes
    voxel_weights = (weights / weights.mean())[classes] if settings.class_weights else 1.0
    if counted is not None:
        voxel_weights = voxel_weights * counted / counted.mean(1, keepdim=True).clamp(min=1 / counted.shape[1])
    log_probabilities = logits.log_softmax(1)
    probabilities = log_probabilities.exp().clamp(_PROBABILITY_MARGIN, 1 - _PROBABILITY_MARGIN)
    log_true = log_probabilities.gather(1, classes[:, None])[:, 0]
    true = log_true.exp().clamp(_PROBABILITY_MARGIN, 1 - _PROBABILITY_MARGIN)

    terms = {}
    if settings.cross_entropy:
        # From the unclamped logarithm, so that a confidently wrong voxel still has a gradient.
        terms["cross_entropy"] = -settings.cross_entropy * (voxel_weights * log_true).mean()
    if settings.dice:
        if regions:
            overlap, sizes = _region_sums(probabilities, classes, regions, counted)
            means = [fmean(class_weights[index] for index in region) for region in ([0], *regions)]
            weights = constant(means, logits.device, logits.dtype)
        else:
            overlap, sizes = _class_sums(probabilities, classes, true, counted)
        if settings.pooled_dice:
            overlap, sizes = overlap.sum(0, keepdim=True), sizes.sum(0, keepdim=True)
        dice = ((2 * overlap + _DICE_EPSILON) / (sizes + _DICE_EPSILON)).mean(0)
        terms["dice"] = settings.dice * (1 - (dice * weights)[1:].sum() / weights[1:].sum())
    if settings.mse:
        terms["mse"] = settings.mse * (voxel_weights * (probabilities.square().sum(1) - 2 * true + 1)).mean()
    return terms


def _class_sums(probabilities: Tensor, classes: Tensor, true: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor]:
    """(B, C): each class's soft overlap, and its predicted plus its true size."""
    empty, ones = probabilities.new_zeros(probabilities.shape[:2]), torch.ones_like(true)
    if counted is not None:
        probabilities, true, ones = probabilities * counted[:, None], true * counted, counted
    return empty.scatter_add(1, classes, true), probabilities.sum(2) + empty.scatter_add(1, classes, ones)


def _region_sums(
    probabilities: Tensor, classes: Tensor, regions: Sequence[Sequence[int]], counted: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Likewise, for the background and then each region."""
    table = [[float(index in region) for index in range(probabilities.shape[1])] for region in ([0], *regions)]
    membership = constant(table, probabilities.device, probabilities.dtype)
    with torch.autocast(probabilities.device.type, enabled=False):  # sums over a patch overflow half precision
        predicted, truth = membership @ probabilities, membership[:, classes].movedim(0, 1)
    if counted is not None:
        predicted, truth = predicted * counted[:, None], truth * counted[:, None]
    return (predicted * truth).sum(2), predicted.sum(2) + truth.sum(2)


def image_terms(prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
    return {"mse": (prediction - target).square().mean()}
