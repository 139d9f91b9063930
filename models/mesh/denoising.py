"""Denoising queries (DINO, Zhang et al., ICLR 2023): noisy copies of the true people, decoded beside the others."""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Ge
from torch import Tensor

from models.mesh.boxes import from_corners, to_corners


@dataclass
class Denoising:
    """The `task.denoising` section."""

    groups: Annotated[int, Ge(0)] = 10  # 0: off
    box_noise: Annotated[float, Ge(0)] = 0.4  # of half the box's side
    parameter_noise: Annotated[float, Ge(0)] = 0.2
    show_parameters: bool = True  # off: copies get only a box, so their pose must come from the image


@dataclass
class NoisyQueries:
    """N = groups × 2 × the batch's most people, ordered by group, then positive before negative, then person."""

    anchors: Tensor  # (B, N, 4)
    parameters: Tensor  # (B, N, 82)
    present: Tensor  # (B, N) bool: not padding
    positive: Tensor  # (N,) bool
    person: Tensor  # (N,): which of its image's people a query copies
    group: Tensor  # (N,)

    def attention_mask(self, ordinary: int) -> Tensor:
        """(B, 1, Q + N, Q + N), true where a query may look: at ordinary queries, and at its own group's people."""
        group = torch.cat([self.group.new_full((ordinary,), -1), self.group])
        present = torch.cat([self.present.new_ones(len(self.present), ordinary), self.present], 1)
        return ((group[:, None] == group) | (group < 0)) & present[:, None, None]


def noisy_queries(boxes: Tensor, parameters: Tensor, present: Tensor, settings: Denoising) -> NoisyQueries:
    """From each image's boxes (B, P, 4) and axis-angle poses with shapes (B, P, 82), padded where not `present`."""
    people = boxes.shape[1]
    slots = torch.arange(settings.groups * 2 * people, device=boxes.device)
    person, negative = slots % people, slots // people % 2 == 1
    boxes, parameters, present = boxes[:, person], parameters[:, person], present[:, person]

    def noise(like: Tensor) -> Tensor:
        """Of random sign, and of a size in 0..1 for positives and 1..2 for negatives."""
        signed = 2 * torch.rand_like(like) - 1
        return signed + negative[:, None] * signed.sign()

    corners = to_corners(boxes) + noise(boxes) * settings.box_noise * boxes[..., 2:].repeat(1, 1, 2) / 2
    low, high = corners.clamp(0, 1).chunk(2, -1)
    anchors = from_corners(torch.cat([low.minimum(high), low.maximum(high)], -1))
    parameters = (parameters + noise(parameters) * settings.parameter_noise) * settings.show_parameters
    anchors = torch.where(present[..., None], anchors, 0.5)  # attention divides by an anchor's size
    return NoisyQueries(anchors, parameters * present[..., None], present, ~negative, person, slots // (2 * people))
