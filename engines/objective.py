"""What a Task optimises: objectives, and the loss terms they return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor


class Summed(NamedTuple):
    """A loss term summed over items (labelled points, people), not yet divided by their number.

    The engine divides it by the count named `per`, taken over the whole global batch (at least 1), so the gradient
    is the same however the batch is split.
    """

    total: Tensor
    per: str


class Logged(NamedTuple):
    """A value to log as `logged/<name>`, averaged as a loss term would be, but no part of the loss."""

    value: Tensor | Summed


# Named, already weighted terms; the loss is their sum. A plain tensor is a mean over the micro-batch, and is weighted
# by the micro-batch's share of the step's samples.
Losses = Tensor | Summed | Mapping[str, Tensor | Summed | Logged]


class Step(NamedTuple):
    """Where a forward stands in the run."""

    number: int  # finished steps before this one
    epoch: int  # 0-based
    total: int  # steps in the run
    shared: dict[str, Any]  # this micro-batch's notes for the step's later objectives; store detached tensors


@dataclass(frozen=True)
class Objective:
    """One update of a step, with its own forward, backward, clipping and optimizer step.

    The whole of `loss(model, batch, step)` runs as one forward of the distributed wrapper, under autocast, so it may
    call the model many times or reach into its parts, and may leave parameters unused. The batch is on the device, and
    the global Python, NumPy and torch generators are seeded for this (step, objective, micro-batch).

    `counts(batch)` sees the batch on the CPU, and returns the item counts that `Summed` terms name: always the same
    keys, zeros included.

    A loss that compares samples, such as InfoNCE, comes in two parts. `encode(model, batch, step)` gives a
    micro-batch's features, with samples along the first axis, and `loss` then gets the whole global batch's features
    in place of a batch. Its gradient is the same on any process count and micro-batch size.
    """

    name: str
    loss: Callable[[Any, Any, Step], Losses]
    counts: Callable[[Any], Mapping[str, float]] | None = None
    stream: str | Sequence[str] | None = None  # unset: the first. With a list, `batch` is a dict by stream name
    every: int = 1  # runs when step.number % every == 0
    clip_norm: float | None = None  # unset: train.clip_norm
    # Keys of Task.optimizers(). Unset: the first, and every other that no objective names.
    optimizer: str | Sequence[str] | None = None
    encode: Callable[[Any, Any, Step], Any] | None = None
