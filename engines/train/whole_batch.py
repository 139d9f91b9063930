"""Losses over the whole global batch, such as InfoNCE, with the true gradient however the batch is split.

Each micro-batch takes the loss over everyone's features, of which only its own carry a gradient. The sum of these
gradients is the whole batch's, as in gradient caching (Gao, Zhang, Han and Callan, 2021).
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engines.errors import UserError
from engines.feeding.plan import Slot
from engines.runtime.ranks import Ranks

Features = Sequence[Tensor]  # of one micro-batch, each with its samples along the first axis


def require_features(leaves: Sequence[Any], objective: str) -> None:
    if not leaves or not all(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves):
        raise UserError(
            f"The encode function of objective '{objective}' must return tensors with samples along their first axis: "
            "one, or a tuple or dict of them. Read a temperature or the like from the model, in the loss."
        )


def exchange(own: Mapping[int, Features], ranks: Ranks) -> dict[int, Features]:
    """Collective. From this rank's features by micro-batch number to all ranks', detached and in order."""
    found: dict[int, Features] = {number: [part.detach() for part in parts] for number, parts in own.items()}
    if ranks.count == 1:
        return found
    layouts = ranks.gather({number: [(part.shape, part.dtype) for part in parts] for number, parts in found.items()})
    for rank, layout in enumerate(layouts):
        for number, kinds in layout.items():
            if rank != ranks.index:
                found[number] = [torch.empty(shape, dtype=dtype, device=ranks.device) for shape, dtype in kinds]
            found[number] = [part.contiguous() for part in found[number]]
            for part in found[number]:
                if part.numel():
                    dist.broadcast(part.view(-1).view(torch.uint8), src=rank)
    return dict(sorted(found.items()))


def joined(everyone: Mapping[int, Features], slot: Slot, live: Features) -> list[Tensor]:
    """The whole batch's features, with the gradient flowing into this micro-batch's."""
    whole = []
    for place, own in enumerate(live):
        parts = {number: features[place] for number, features in everyone.items()}
        if not slot.share:  # padding adds no sample, but its backward must still reach the model
            parts[-1] = own[:0]
        elif own.requires_grad:
            # The loss is weighted by the slot's share, which is right for parameters that it uses directly. These
            # features are in no other slot's gradient, so for them the weight is undone.
            parts[slot.number] = own.detach() + (own - own.detach()) / slot.share
        if len({part.shape[1:] for part in parts.values()}) > 1:
            raise UserError(
                "An encode function gave other shapes for other micro-batches: "
                f"{sorted({tuple(part.shape) for part in parts.values()})}. Pad or pool all but the first axis."
            )
        whole.append(torch.cat(list(parts.values())))
    return whole
