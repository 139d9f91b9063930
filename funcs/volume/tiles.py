"""A network's outputs for one scan, brought from the model's grid to the scan's, tile by tile, in bounded memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data.formats.scans import Reorientation, Volume
from data.volume.plan import Plan, place
from data.volume.resampling import Box, interpolate_axes, obliquity, read_by
from engines import warn
from funcs.volume.settings import PredictSettings
from models.volume.windows import Network, blend_windows
from models.warping import sample, transform_coordinates, voxel_coordinates

_TILE_VALUES = 2**22  # logits taken to the scan's grid at a time
_CERTAIN = 1e4  # a logit that wins any softmax
_RIVALS = 6  # a tile's commonest winners, with which all other classes are compared
_SURER = 0.005  # by less than this, an oblique scan is straightened


@dataclass(frozen=True)
class Member:
    """A model with the plan it was trained under."""

    network: Network
    plan: Plan


class ModelInput:
    """A scan on one member's grid. Boxes index the scan, turned to the plan's axes; regions, the model's grid."""

    def __init__(self, member: Member, scan: Volume, settings: PredictSettings, device: torch.device) -> None:
        self.member, self.settings = member, settings
        plan = member.plan
        placed = place(scan, plan)
        self.origin, self.step, self.is_straightened = placed.origin, placed.step, placed.is_straightened
        self.shape = placed.grid.shape
        turned = Reorientation(scan.grid, plan.axes).grid
        self.scan_shape, self.to_model = turned.shape, turned.indices_in(placed.grid)
        wanted = settings.window[::-1] if settings.window else plan.patch
        # A larger window need not reach further than the image, rounded up to whole patches.
        self.window = [min(w, -(-s // p) * p) for w, s, p in zip(wanted, self.shape, plan.patch, strict=True)]
        padding = [n for w, s in zip(self.window[::-1], self.shape[::-1], strict=True) for n in (0, max(w - s, 0))]
        self.image = placed.standardise(torch.nn.functional.pad(placed.image, padding)).to(device)

    def region(self, box: Box) -> Box:
        """The model voxels that interpolating `box` reads."""
        if not self.is_straightened:
            return read_by(self._positions(box), self.shape)
        corners = np.array(list(itertools.product(*((side.start, side.stop - 1) for side in box), [1]))).T
        return read_by(list(self.to_model[:3] @ corners), self.shape)

    def run(self, region: Box) -> Tensor:
        settings = self.settings
        return blend_windows(
            self.member.network, self.image, region, self.window, settings.overlap, settings.window_batch
        )

    def on_scan_grid(self, outputs: Tensor, region: Box, box: Box) -> Tensor:
        """Where the model sees nothing, the first class is certain and a continuous target is 0."""
        if self.is_straightened:
            return self._turned_back(outputs, region, box)
        positions = self._positions(box)
        resampled = interpolate_axes(outputs, [p - part.start for p, part in zip(positions, region, strict=True)])
        for axis, (position, side) in enumerate(zip(positions, self.shape, strict=True)):
            unseen = np.flatnonzero((position < -0.5) | (position > side - 0.5))
            if unseen.size and self.member.plan.label_ids:
                resampled[0].index_fill_(axis, torch.from_numpy(unseen).to(outputs.device), _CERTAIN)
        return resampled

    def _positions(self, box: Box) -> list[NDArray[np.float64]]:
        return [((np.arange(s.start, s.stop) - self.origin[i]) / self.step[i]).round(6) for i, s in enumerate(box)]

    def _turned_back(self, outputs: Tensor, region: Box, box: Box) -> Tensor:
        matrix = self.to_model.copy()
        matrix[:, 3] = matrix @ [*(side.start for side in box), 1] - [*(side.start for side in region), 0]
        indices = voxel_coordinates([side.stop - side.start for side in box], outputs.device)
        points = transform_coordinates(matrix.astype(np.float32), indices)
        resampled = sample(outputs[None], points[None], "border")[0]
        for position, part, side in zip(points, region, self.shape, strict=True):
            unseen = (position + (part.start - (side - 1) / 2)).abs() > side / 2
            resampled.masked_fill_(unseen, 0)
            if self.member.plan.label_ids:
                resampled[0].masked_fill_(unseen, _CERTAIN)
        return resampled


@dataclass(frozen=True)
class Tile:
    """The outputs in `region`, which are all that `box` needs."""

    seen: ModelInput
    outputs: Tensor
    region: Box
    box: Box

    def on_scan_grid(self) -> Tensor:
        return self.seen.on_scan_grid(self.outputs, self.region, self.box)

    def winners(self) -> Tensor:
        """The argmax of `on_scan_grid()`.

        A class that loses to one and the same rival at every model voxel loses between them too, so it need not be
        interpolated. Of a hundred organs, a handful are left in any tile.
        """
        if len(self.outputs) <= _RIVALS or 2 * voxels_in(self.region) >= voxels_in(self.box):
            return self.on_scan_grid().max(0).indices  # faster than argmax on a CPU
        logits = self.outputs.movedim(0, -1).flatten(0, 2)
        kept = torch.arange(logits.shape[1], device=logits.device)
        for rival in np.argsort(-np.bincount(logits.argmax(1).cpu().numpy()))[:_RIVALS].tolist():
            can_win = (logits[:, kept] - logits[:, rival, None]).amax(0) >= 0
            kept = kept[can_win | (kept == 0)]  # the background stays, for where the model sees nothing
        return kept[self.seen.on_scan_grid(self.outputs[kept], self.region, self.box).max(0).indices]


def tiles_of(
    members: Sequence[Member], scan: Volume, settings: PredictSettings, device: torch.device
) -> Iterator[list[Tile]]:
    """For each box of a tiling of the turned scan, every member's tile. Each list is emptied before the next."""
    inputs = [_surer_input(member, scan, settings, device) for member in members]
    side = round((_TILE_VALUES / members[0].plan.outputs) ** (1 / 3))
    for block in _blocks(inputs):
        runs = [(seen, region, seen.run(region)) for seen in inputs for region in [seen.region(block)]]
        spans = ([slice(n, min(n + side, part.stop)) for n in range(part.start, part.stop, side)] for part in block)
        for box in itertools.product(*spans):
            tiles = [_tile(*run, box) for run in runs]
            yield tiles
            tiles.clear()
        del runs  # before the next block's are allocated


def voxels_in(box: Box) -> int:
    return math.prod(side.stop - side.start for side in box)


def _surer_input(member: Member, scan: Volume, settings: PredictSettings, device: torch.device) -> ModelInput:
    """An oblique scan may cut across upright anatomy, or have been planned along tilted anatomy.

    Its header cannot say which. The network can: it is less sure of anatomy that it sees askew.
    """
    seen = ModelInput(member, scan, settings, device)
    if not seen.is_straightened:
        return seen
    as_it_lies = ModelInput(replace(member, plan=replace(member.plan, straighten_above=90)), scan, settings, device)
    is_kept = bool(member.plan.label_ids) and _certainty(as_it_lies) > _certainty(seen) + _SURER
    how = "along its own axes, where the model is surer" if is_kept else "resampled to the scanner's axes"
    warn(f"{scan.source} is {obliquity(scan.grid):.0f}° oblique, and was seen {how}.")
    return as_it_lies if is_kept else seen


def _certainty(seen: ModelInput) -> float:
    """The mean foreground probability, weighted by itself, in a quick pass with the least overlap."""
    settings, sums = seen.settings, np.zeros(2)
    for region in map(seen.region, _blocks([seen])):
        logits = blend_windows(seen.member.network, seen.image, region, seen.window, 0, settings.window_batch)
        for plane in logits.unbind(1):
            foreground = plane.softmax(0)[1:]
            sums += [float(foreground.square().sum()), float(foreground.sum())]
        del logits, plane
    return float(sums[0] / (sums[1] or 1))


def _tile(seen: ModelInput, whole: Box, outputs: Tensor, box: Box) -> Tile:
    # Clipped, because rounding may put a tile's corner a hair outside its block's region.
    pairs = list(zip(seen.region(box), whole, strict=True))
    region = tuple(slice(max(part.start, outer.start), min(part.stop, outer.stop)) for part, outer in pairs)
    within = [slice(a.start - b.start, a.stop - b.start) for a, b in zip(region, whole, strict=True)]
    return Tile(seen, outputs[:, *within], region, box)


def _blocks(inputs: Sequence[ModelInput]) -> list[Box]:
    """A tiling of the scan whose blocks' logits fit in `memory_gb`, or are about one window.

    A window on a border runs once for each block it touches, so cuts go across the axis that is the most windows long.
    """
    counts, shape = np.ones(3, int), inputs[0].scan_shape
    max_voxels = inputs[0].settings.memory_gb * 2**30 / (4 * inputs[0].member.plan.outputs)
    windows_per_side = np.linalg.norm(inputs[0].to_model[:3, :3], axis=0) * shape / inputs[0].window
    while True:
        edges = [np.unique(np.linspace(0, side, n + 1).astype(int)) for side, n in zip(shape, counts, strict=True)]
        blocks = list(itertools.product(*([slice(*pair) for pair in itertools.pairwise(e.tolist())] for e in edges)))
        largest = max(sum(voxels_in(seen.region(block)) for seen in inputs) for block in blocks)
        if largest <= max_voxels or (windows_per_side / counts).max() <= 1:
            return blocks
        counts[(windows_per_side / counts).argmax()] += 1
