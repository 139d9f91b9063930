"""Registering pairs: the stages in their order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from data.deform.datasets import place_pair
from data.deform.grids import carry_field
from data.deform.pairs import Pair
from data.deform.transforms import Transform
from funcs.deform.settings import DeformSettings, InferenceSettings
from funcs.deform.stages.deformable import fit_deformable
from funcs.deform.stages.levels import slab_normal
from funcs.deform.stages.linear import FINE_VOXELS, ROUGH_VOXELS, align
from funcs.deform.stages.pose import Pose, find_pose
from funcs.deform.stages.refinement import refine
from funcs.deform.stages.simplest import Need, can_be_judged
from funcs.deform.stages.sliding import with_still_parts
from models.deform.diffusion import evenly_spaced_times, recover
from models.deform.fields import axis_lengths
from models.deform.network import Text
from models.devices import sent


class Registration(NamedTuple):
    pair: Pair  # with the alignment that the stages found
    # The transform after each: `unregistered` (the initial translation), `affine` and `network` if they ran, `final`.
    stages: dict[str, Transform]
    pose: Pose | None  # if it was searched for, and is used
    stopped_at: str  # the last stage that is in the result; "unregistered" without any, and "saved" for a given one


@dataclass(frozen=True, eq=False)
class _State:
    """Where the stages so far leave a pair."""

    pair: Pair
    field: Tensor
    stage: str = "unregistered"
    pose: Pose | None = None
    rigid: Pair | None = None  # what the affine stage started from

    @classmethod
    def of(cls, pair: Pair) -> "_State":
        return cls(pair, torch.zeros(len(pair.fixed.grid.shape), *pair.fixed.grid.shape))

    @property
    def transform(self) -> Transform:
        pair = self.pair
        return Transform(pair.fixed.grid, pair.moving.grid, pair.shift, self.field, pair.linear)


def register(
    network: nn.Module,
    pairs: Sequence[Pair],
    settings: DeformSettings,
    text: NDArray[np.float32] | None = None,
    device: torch.device | None = None,
) -> list[Registration]:
    """The pairs share the network's forwards. `device` defaults to the network's."""
    device, wanted = device or next(network.parameters(), torch.empty(0)).device, settings.inference
    states = as_they_lie = [_State.of(pair) for pair in pairs if pair.saved is None]
    if wanted.finds_pose:
        with torch.autocast(device.type, enabled=False):
            states = [_posed(state, "affine" in wanted.stages, device) for state in states]
    if wanted.uses_network and states:
        states = _recovered(network, states, settings, text, device)
        if wanted.finds_pose:  # which can turn round, plain shapes wrongly, and further than the network undoes
            rivals = _recovered(network, as_they_lie, settings, text, device)
            states = [_better(*both) for both in zip(states, rivals, strict=True)]
    found = (_finished(*both, wanted, device) for both in zip(as_they_lie, states, strict=True))
    return [next(found) if pair.saved is None else _as_saved(pair, pair.saved) for pair in pairs]


def repeated_text(vector: NDArray[np.float32] | None, count: int, device: torch.device) -> Text | None:
    if vector is None:
        return None
    return Text(sent(vector, device).expand(count, -1), torch.ones(count, dtype=torch.bool, device=device))


def _as_saved(pair: Pair, saved: Transform) -> Registration:
    stages = {"unregistered": _State.of(pair).transform, "final": saved}
    return Registration(replace(pair, shift=saved.shift, linear=saved.linear), stages, None, "saved")


def _posed(state: _State, affine: bool, device: torch.device) -> _State:
    pose = find_pose(state.pair)
    rigid = align(pose.pair, True, device, ROUGH_VOXELS if affine else FINE_VOXELS)
    if not affine:
        return _State(rigid, state.field, "rigid", pose)
    # Held rigid, a slab slides to where the other body is as wide as its own.
    start = rigid if slab_normal(rigid) is None else pose.pair
    return _State(align(start, False, device), state.field, "affine", pose, rigid)


@torch.no_grad()
def _recovered(
    network: nn.Module,
    states: Sequence[_State],
    settings: DeformSettings,
    text: NDArray[np.float32] | None,
    device: torch.device,
) -> list[_State]:
    fixed, moving = torch.stack([place_pair(state.pair, settings.grid) for state in states]).to(device).split(1, dim=1)
    times = sent(evenly_spaced_times(settings.inference.network_steps), device)[:, None].expand(-1, len(states))
    texts = repeated_text(text, len(states), device)
    fields = recover(network, moving, fixed, times, text=texts, gain=settings.registration.gain)
    grids = [state.pair.fixed.grid for state in states]
    return [
        replace(state, field=carry_field(field, settings.grid.around(grid), grid), stage="network")
        for state, grid, field in zip(states, grids, (fields * axis_lengths(fields)).cpu(), strict=True)
    ]


def _better(posed: _State, as_it_lies: _State) -> _State:
    """By the squared error within the user's masks, since the network needs one contrast in any case."""
    fixed, moving = as_it_lies.pair.fixed, as_it_lies.pair.moving
    shown = moving.scaled if moving.mask is None else moving.scaled * moving.mask

    def mismatch(state: _State) -> float:
        errors = np.square(state.transform.warp_image(shown[None])[0] - fixed.scaled)
        return float((errors if fixed.mask is None else errors[fixed.mask]).mean())

    return min(posed, as_it_lies, key=mismatch)


def _finished(first: _State, state: _State, wanted: InferenceSettings, device: torch.device) -> Registration:
    """The stages after the network."""
    refines, start = "refine" in wanted.stages and wanted.refine.steps > 0, state
    with torch.autocast(device.type, enabled=False):
        if wanted.stop_early and not (wanted.uses_network or refines) and can_be_judged(state.pair):
            state = _simplest(first, state, wanted, device)
        elif "deformable" in wanted.stages:
            field = fit_deformable(state.pair, state.field, wanted.deformable, device)
            state = replace(state, field=field, stage="deformable")
    if refines:
        state = replace(state, field=refine(state.pair, state.field, wanted.refine, device), stage="refine")
    stages = {"unregistered": first.transform}
    if wanted.finds_pose:
        stages["affine"] = replace(state, field=first.field).transform
    if "network" in wanted.stages:
        stages["network"] = replace(state, field=start.field).transform
    return Registration(state.pair, stages | {"final": state.transform}, state.pose, state.stage)


def _simplest(first: _State, state: _State, wanted: InferenceSettings, device: torch.device) -> _State:
    if not ("deformable" in wanted.stages or state.rigid):
        return state
    need = Need(state.pair)
    if "deformable" in wanted.stages:
        field = fit_deformable(state.pair, state.field, wanted.deformable, device, need.of_field)
        if field is not state.field:
            if need.is_one_subject:
                alignments = [state.rigid or state.pair, first.pair]
                field = with_still_parts(state.pair, field, alignments, wanted.deformable, device)
            return replace(state, field=field, stage="deformable")
    if state.rigid and not need.of_affine(rigid := align(state.rigid, True, device)):
        return replace(state, pair=rigid, stage="rigid")
    return state
