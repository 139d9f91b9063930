"""Ways to turn (N, V, C) probabilities and an (N, V) mask into one class per point. Masked views have no effect."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

UNSEEN = 255
PROBABILITY_FLOOR = 1e-12


class Decision(NamedTuple):
    label: Tensor  # (N,) int64; UNSEEN for a point with no view
    confidence: Tensor  # (N,) in 0..1; 0 for a point with no view


def _decide(scores: Tensor, mask: Tensor) -> Decision:
    confidence, label = scores.max(1)
    seen = mask.any(1)
    return Decision(torch.where(seen, label, UNSEEN), torch.where(seen, confidence.clamp(max=1), 0))


def _average(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask[..., None], values, 0).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def weighted(probs: Tensor, mask: Tensor, log_weights: Tensor) -> Decision:
    return _decide(torch.where(mask[..., None], log_weights.exp()[..., None] * probs, 0).sum(1), mask)


def mean(probs: Tensor, mask: Tensor) -> Decision:
    return _decide(_average(probs, mask), mask)


def log_mean_scores(probs: Tensor, mask: Tensor) -> Tensor:
    return _average(probs.clamp(min=PROBABILITY_FLOOR).log(), mask)


def log_mean(probs: Tensor, mask: Tensor) -> Decision:
    """The normalised geometric mean."""
    return _decide(log_mean_scores(probs, mask).softmax(1), mask)


def vote(probs: Tensor, mask: Tensor) -> Decision:
    """A tie goes to the higher mean probability. The confidence is the winner's share of the votes."""
    shares = _average(torch.zeros_like(probs).scatter_(2, probs.argmax(2, keepdim=True), 1), mask)
    top = shares.amax(1, keepdim=True)
    winner = _decide(_average(probs, mask).masked_fill(shares < top, -1), mask)
    return Decision(winner.label, top.squeeze(1))


def oracle(probs: Tensor, mask: Tensor, target: Tensor) -> Tensor:
    """The target if any view predicts it, else the mean's class. No bound: a blend can pick what no view does."""
    is_offered = ((probs.argmax(2) == target[:, None]) & mask).any(1)
    return torch.where(is_offered, target, mean(probs, mask).label)


RULES: dict[str, Callable[[Tensor, Tensor], Decision]] = {"mean": mean, "vote": vote, "log_mean": log_mean}
