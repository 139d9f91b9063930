"""Registering pairs: the stages in their order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from data.deform.datasets import place_pair
from data.deform.grids import carry_field
from data.deform.pairs import Pair
from data.deform.transforms import Transform
from funcs.deform.refinement import refine
from funcs.deform.settings import DeformSettings
from funcs.deform.stages.deformable import fit_deformable
from funcs.deform.stages.linear import align
from funcs.deform.stages.pose import Pose, find_pose
from models.deform.diffusion import evenly_spaced_times, recover
from models.deform.fields import axis_lengths
from models.deform.network import Text
from models.devices import sent

Stages = dict[str, Transform]


class Registration(NamedTuple):
    pair: Pair  # with the alignment that the stages found
    stages: Stages
    pose: Pose | None  # if it was searched for


def register(
    network: nn.Module,
    pair: Pair,
    settings: DeformSettings,
    text: NDArray[np.float32] | None = None,
    device: torch.device | None = None,
) -> Stages:
    """The transform after each stage.

    `unregistered` is the initial translation alone, and `final` the result. Between them are `affine` (after the rigid
    and affine stages) and `network`, where those are among the stages. `device` defaults to the network's.
    """
    return register_together(network, [pair], settings, text, device)[0].stages


def register_together(
    network: nn.Module,
    pairs: Sequence[Pair],
    settings: DeformSettings,
    text: NDArray[np.float32] | None = None,
    device: torch.device | None = None,
) -> list[Registration]:
    """`register` for several pairs, which share the network's forwards."""
    device, wanted = device or next(network.parameters(), torch.empty(0)).device, settings.inference
    fields = [torch.zeros(len(pair.fixed.grid.shape), *pair.fixed.grid.shape) for pair in pairs]
    results: list[Stages] = [{} for _ in pairs]

    def record(stage: str) -> None:
        for result, pair, field in zip(results, pairs, fields, strict=True):
            result[stage] = Transform(pair.fixed.grid, pair.moving.grid, pair.shift, field, pair.linear)

    record("unregistered")
    poses: Sequence[Pose | None] = [None] * len(pairs)
    if wanted.finds_pose:
        with torch.autocast(device.type, enabled=False):
            poses = found = [find_pose(pair) for pair in pairs]
            pairs = [align(pose.pair, wanted.has("affine"), device) for pose in found]
        record("affine")
    if wanted.has("network"):
        fields = _recovered_fields(network, pairs, settings, text, device) if wanted.network_steps else fields
        record("network")
    if wanted.has("deformable"):
        with torch.autocast(device.type, enabled=False):
            fields = [fit_deformable(*both, wanted.deformable, device) for both in zip(pairs, fields, strict=True)]
    if wanted.has("refine") and wanted.refine.steps:
        fields = [refine(*both, wanted.refine, device) for both in zip(pairs, fields, strict=True)]
    record("final")
    return [Registration(*parts) for parts in zip(pairs, results, poses, strict=True)]


def repeated_text(vector: NDArray[np.float32] | None, count: int, device: torch.device) -> Text | None:
    if vector is None:
        return None
    return Text(sent(vector, device).expand(count, -1), torch.ones(count, dtype=torch.bool, device=device))


@torch.no_grad()
def _recovered_fields(
    network: nn.Module,
    pairs: Sequence[Pair],
    settings: DeformSettings,
    text: NDArray[np.float32] | None,
    device: torch.device,
) -> list[Tensor]:
    fixed, moving = torch.stack([place_pair(pair, settings.grid) for pair in pairs]).to(device).split(1, dim=1)
    times = sent(evenly_spaced_times(settings.inference.network_steps), device)[:, None].expand(-1, len(pairs))
    texts = repeated_text(text, len(pairs), device)
    fields = recover(network, moving, fixed, times, text=texts, gain=settings.registration.gain)
    return [
        carry_field(field, settings.grid.around(pair.fixed.grid), pair.fixed.grid)
        for field, pair in zip((fields * axis_lengths(fields)).cpu(), pairs, strict=True)
    ]
