"""What the network may see in training: degraded condition images, and partial fields of view."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from models.deform.diffusion import ForwardProcess
from models.deform.fields import area_mean, pull, region, resize
from models.deform.network import TIME_STEPS
from models.devices import sent

DEGRADATIONS = ("none", "adding", "downsample", "slice", "slice1", "uncon")
# An outline needs no fine noise, and this grid costs a sixtieth of the full one.
OUTLINE_PROCESS = ForwardProcess(control_grid=16)


class Condition(NamedTuple):
    image: Tensor  # (B,1,*S)
    valid: Tensor  # (B,1,*S), 1 where the image was observed
    kept: Tensor  # (B,), the share of information left


def degrade(image: Tensor, name: str) -> Condition:
    """Apply one of `DEGRADATIONS` to a (1,1,*S) image."""
    shape = image.shape[2:]
    valid, kept = torch.ones_like(image), 1.0
    if name == "adding":
        kept = random.random()
        image = kept * image + (1 - kept) * sent(torch.rand(image.shape), image.device, image.dtype)
    elif name == "downsample":
        factors = [random.uniform(1 / 8, 1) for _ in shape]
        small = [max(1, round(factor * side)) for factor, side in zip(factors, shape, strict=True)]
        image = resize(area_mean(image, small), shape, align_corners=False)
        kept = math.prod(factors) ** (1 / len(shape))
    elif name in ("slice", "slice1"):
        axis = random.randrange(len(shape))
        every = random.randint(2, 8) if name == "slice" else shape[axis]
        slices = range(random.randrange(min(every, shape[axis])), shape[axis], every)
        valid.zero_().movedim(2 + axis, 0)[slices.start :: every].fill_(1)
        image, kept = image * valid, len(slices) / shape[axis]
    elif name == "uncon":
        image, valid, kept = torch.zeros_like(image), valid.zero_(), 0.0
    return Condition(image, valid, torch.full((1,), kept, device=image.device))


def draw_conditions(images: Tensor, odds: Mapping[str, float]) -> Condition:
    """Each image gets its own degradation, drawn in proportion to `odds`."""
    names = random.choices(list(odds), list(odds.values()), k=len(images))
    singles = [degrade(image[None], name) for image, name in zip(images, names, strict=True)]
    return Condition(*(torch.cat(parts) for parts in zip(*singles, strict=True)))


def draw_blind_masks(images: Tensor, probability: float) -> Tensor:
    """Per image, a warped box over 50-100% of each axis with the given probability, and otherwise all ones."""
    masks = torch.ones_like(images)
    for index in range(len(images)):
        if random.random() < probability:
            masks[index] = _warped_box(images.shape[2:], images.device)
    return masks


def _warped_box(shape: Sequence[int], device: torch.device) -> Tensor:
    lengths = [math.ceil(random.uniform(0.5, 1) * side) for side in shape]
    starts = [random.randint(0, side - length) for side, length in zip(shape, lengths, strict=True)]
    box = torch.zeros(1, 1, *shape, device=device)
    region(box, (slice(start, start + length) for start, length in zip(starts, lengths, strict=True))).fill_(1)
    # A field of its own: the image's would let the network read the answer off the box's edges.
    field = OUTLINE_PROCESS.draw([random.randrange(1, TIME_STEPS)], shape, device).total
    return (pull(box, field)[0] > 0.5).float()
