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
from funcs.deform.settings import DeformSettings
from funcs.deform.stages.deformable import fit_deformable
from funcs.deform.stages.linear import align
from funcs.deform.stages.pose import Pose, find_pose
from funcs.deform.stages.refinement import refine
from models.deform.diffusion import evenly_spaced_times, recover
from models.deform.fields import axis_lengths
from models.deform.network import Text
from models.devices import sent

Stages = dict[str, Transform]


class Registration(NamedTuple):
    pair: Pair  # with the alignment that the stages found
    # The transform after each: `unregistered` (the initial translation), `affine` and `network` if they ran, `final`.
    stages: Stages
    pose: Pose | None  # if it was searched for, and is used


class _Start(NamedTuple):
    """Where the stages up to the network leave a pair."""

    pair: Pair
    field: Tensor
    pose: Pose | None

    def posed(self, affine: bool, device: torch.device) -> "_Start":
        pose = find_pose(self.pair)
        return _Start(align(pose.pair, affine, device), self.field, pose)


def _better(posed: _Start, as_it_lies: _Start) -> _Start:
    """By the squared error within the user's masks, since the network needs one contrast in any case."""
    fixed, moving = as_it_lies.pair.fixed, as_it_lies.pair.moving
    shown = moving.scaled if moving.mask is None else moving.scaled * moving.mask

    def mismatch(start: _Start) -> float:
        transform = Transform(fixed.grid, moving.grid, start.pair.shift, start.field, start.pair.linear)
        errors = np.square(transform.warp_image(shown[None])[0] - fixed.scaled)
        return float((errors if fixed.mask is None else errors[fixed.mask]).mean())

    return min(posed, as_it_lies, key=mismatch)


def register(
    network: nn.Module,
    pairs: Sequence[Pair],
    settings: DeformSettings,
    text: NDArray[np.float32] | None = None,
    device: torch.device | None = None,
) -> list[Registration]:
    """The pairs share the network's forwards. `device` defaults to the network's."""
    device, wanted = device or next(network.parameters(), torch.empty(0)).device, settings.inference
    fields = [torch.zeros(len(pair.fixed.grid.shape), *pair.fixed.grid.shape) for pair in pairs]
    results: list[Stages] = [{} for _ in pairs]

    def record(stage: str) -> None:
        for result, pair, field in zip(results, pairs, fields, strict=True):
            result[stage] = Transform(pair.fixed.grid, pair.moving.grid, pair.shift, field, pair.linear)

    record("unregistered")
    starts = as_they_lie = [_Start(pair, field, None) for pair, field in zip(pairs, fields, strict=True)]
    if wanted.finds_pose:
        with torch.autocast(device.type, enabled=False):
            starts = [start.posed(wanted.has("affine"), device) for start in starts]
    if wanted.has("network") and wanted.network_steps:
        starts = _recovered(network, starts, settings, text, device)
        if wanted.finds_pose:  # which can turn round, plain shapes wrongly, and further than the network undoes
            rivals = _recovered(network, as_they_lie, settings, text, device)
            starts = [_better(*both) for both in zip(starts, rivals, strict=True)]
    pairs = [start.pair for start in starts]
    if wanted.finds_pose:
        record("affine")
    fields = [start.field for start in starts]
    if wanted.has("network"):
        record("network")
    if wanted.has("deformable"):
        with torch.autocast(device.type, enabled=False):
            fields = [fit_deformable(*both, wanted.deformable, device) for both in zip(pairs, fields, strict=True)]
    if wanted.has("refine") and wanted.refine.steps:
        fields = [refine(*both, wanted.refine, device) for both in zip(pairs, fields, strict=True)]
    record("final")
    return [Registration(*parts) for parts in zip(pairs, results, (start.pose for start in starts), strict=True)]


def repeated_text(vector: NDArray[np.float32] | None, count: int, device: torch.device) -> Text | None:
    if vector is None:
        return None
    return Text(sent(vector, device).expand(count, -1), torch.ones(count, dtype=torch.bool, device=device))


@torch.no_grad()
def _recovered(
    network: nn.Module,
    starts: Sequence[_Start],
    settings: DeformSettings,
    text: NDArray[np.float32] | None,
    device: torch.device,
) -> list[_Start]:
    fixed, moving = torch.stack([place_pair(start.pair, settings.grid) for start in starts]).to(device).split(1, dim=1)
    times = sent(evenly_spaced_times(settings.inference.network_steps), device)[:, None].expand(-1, len(starts))
    texts = repeated_text(text, len(starts), device)
    fields = recover(network, moving, fixed, times, text=texts, gain=settings.registration.gain)
    return [
        start._replace(field=carry_field(field, settings.grid.around(start.pair.fixed.grid), start.pair.fixed.grid))
        for start, field in zip(starts, (fields * axis_lengths(fields)).cpu(), strict=True)
    ]
