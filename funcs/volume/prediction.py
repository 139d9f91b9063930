"""From a scan to a prediction on the scan's own grid, for one model or an ensemble, in bounded memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data.nifti import Reorientation, Volume
from data.volume.cases import class_dtype
from data.volume.plan import Box, Plan, interpolate_axes, place, read_by
from engines import UserError
from funcs.volume.postprocessing import clean_mask, keep_largest_piece
from funcs.volume.settings import PredictSettings
from models.volume.windows import Network, blend_windows

_SLAB_VALUES = 2**22  # logits taken to the scan's grid at a time
_CERTAIN = 1e4  # a logit that wins any softmax


@dataclass(frozen=True)
class Member:
    """A model with the plan it was trained under."""

    network: Network
    plan: Plan


@dataclass(frozen=True)
class Segmentation:
    classes: NDArray[Any]  # indices into the plan's label ids
    mask: NDArray[np.float32]  # 0..1: how surely a voxel is foreground
    probabilities: NDArray[np.float32] | None  # (classes, *shape), before post-processing


def segment(
    members: Sequence[Member], scan: Volume, settings: PredictSettings, device: torch.device, keep_probabilities: bool
) -> Segmentation:
    plan = members[0].plan
    turn = Reorientation(scan.grid, plan.axes)
    shape = turn.grid.shape
    if keep_probabilities and (needed := 4 * plan.outputs * math.prod(shape) / 2**30) > settings.memory_gb:
        raise UserError(
            f"The probabilities of {plan.outputs} classes on {scan.grid.shape} voxels take {needed:.1f} GB. Raise "
            "task.predict.memory_gb above that, or take probabilities out of task.predict.outputs."
        )
    classes, mask = np.empty(shape, class_dtype(plan.outputs)), np.empty(shape, np.float32)
    probabilities = np.empty((plan.outputs, *shape), np.float32) if keep_probabilities else None
    first = int(settings.postprocess == "mask")  # there the mask alone decides on background
    for box, logits in _outputs_by_slab(members, scan, settings, device):
        mean = _mean([member.movedim(0, -1).softmax(-1) for member in logits]).cpu().numpy()
        logits.clear()  # they may be views that would keep their block alive while the next is computed
        classes[box], mask[box] = mean[..., first:].argmax(-1) + first, 1 - mean[..., 0]
        if probabilities is not None:
            probabilities[:, *box] = np.moveaxis(mean, -1, 0)

    if settings.postprocess == "mask":
        mask = clean_mask(mask, plan.spacing / turn.grid.spacing, turn.grid.spacing, settings.mask_opening)
        classes *= mask > 0.5
    for label in settings.single_component_labels:
        keep_largest_piece(classes, plan.label_ids.index(label))
    return Segmentation(
        turn.undo(classes), turn.undo(mask), None if probabilities is None else turn.undo(probabilities)
    )


def regress(
    members: Sequence[Member], scan: Volume, settings: PredictSettings, device: torch.device
) -> NDArray[np.float32]:
    """(channels, *scan.grid.shape) in the target's units; 0 outside the model's field of view."""
    turn = Reorientation(scan.grid, members[0].plan.axes)
    values = np.empty((members[0].plan.outputs, *turn.grid.shape), np.float32)
    scales = torch.tensor([member.plan.target_scales for member in members], device=device)[..., None, None, None]
    for box, outputs in _outputs_by_slab(members, scan, settings, device):
        values[:, *box] = _mean([output * scale for output, scale in zip(outputs, scales, strict=True)]).cpu().numpy()
    return turn.undo(values)


class _View:
    """One member's view of one scan. Boxes index the scan, turned to the plan's axes."""

    def __init__(self, member: Member, scan: Volume, settings: PredictSettings, device: torch.device) -> None:
        self.member, self.settings = member, settings
        plan = member.plan
        placed = place(scan, plan)
        self.origin, self.step = placed.origin, placed.step
        self.shape = placed.grid.shape
        wanted = settings.window[::-1] if settings.window else plan.patch
        # A larger window need not reach further than the image, rounded up to whole patches.
        self.window = [min(w, -(-s // p) * p) for w, s, p in zip(wanted, self.shape, plan.patch, strict=True)]
        padding = [n for w, s in zip(self.window[::-1], self.shape[::-1], strict=True) for n in (0, max(w - s, 0))]
        self.image = placed.standardise(torch.nn.functional.pad(placed.image, padding)).to(device)

    def positions(self, box: Box) -> list[NDArray[np.float64]]:
        return [((np.arange(s.start, s.stop) - self.origin[i]) / self.step[i]).round(6) for i, s in enumerate(box)]

    def region(self, box: Box) -> Box:
        """The model voxels that interpolating `box` reads."""
        return read_by(self.positions(box), self.shape)

    def run(self, region: Box) -> Tensor:
        settings = self.settings
        return blend_windows(
            self.member.network, self.image, region, self.window, settings.overlap, settings.window_batch
        )

    def on_scan_grid(self, outputs: Tensor, region: Box, box: Box) -> Tensor:
        positions = self.positions(box)
        resampled = interpolate_axes(outputs, [p - part.start for p, part in zip(positions, region, strict=True)])
        if self.member.plan.label_ids:
            for axis, (position, side) in enumerate(zip(positions, self.shape, strict=True)):
                unseen = torch.from_numpy(np.flatnonzero((position < -0.5) | (position > side - 0.5)))
                resampled[0].index_fill_(axis, unseen.to(outputs.device), _CERTAIN)
        return resampled


def _outputs_by_slab(
    members: Sequence[Member], scan: Volume, settings: PredictSettings, device: torch.device
) -> Iterator[tuple[Box, list[Tensor]]]:
    """Slabs that tile the turned scan, each with every member's outputs on it."""
    views = [_View(member, scan, settings, device) for member in members]
    channels = members[0].plan.outputs
    shape = Reorientation(scan.grid, members[0].plan.axes).grid.shape
    for block in _blocks(shape, views, settings.memory_gb * 2**30 / (4 * channels)):
        regions = [view.region(block) for view in views]
        outputs = [view.run(region) for view, region in zip(views, regions, strict=True)]
        thickness = max(1, _SLAB_VALUES // (channels * _voxels(block[1:])))
        for start in range(block[0].start, block[0].stop, thickness):
            slab = (slice(start, min(start + thickness, block[0].stop)), *block[1:])
            yield slab, [view.on_scan_grid(outputs[i], regions[i], slab) for i, view in enumerate(views)]
        del outputs  # before the next block's are allocated


def _blocks(shape: Sequence[int], views: Sequence[_View], max_voxels: float) -> list[Box]:
    """A tiling whose blocks need at most `max_voxels` model voxels, or about one window.

    A window on a border runs once for each block it touches, so cuts go across the axis that is the most windows long.
    """
    counts = np.ones(3, int)
    windows_per_side = np.divide(shape, views[0].step * views[0].window)
    while True:
        edges = [np.unique(np.linspace(0, side, n + 1).astype(int)) for side, n in zip(shape, counts, strict=True)]
        blocks = list(itertools.product(*([slice(*pair) for pair in itertools.pairwise(e.tolist())] for e in edges)))
        largest = max(sum(_voxels(view.region(block)) for view in views) for block in blocks)
        if largest <= max_voxels or (windows_per_side / counts).max() <= 1:
            return blocks
        counts[(windows_per_side / counts).argmax()] += 1


def _voxels(box: Box) -> int:
    return math.prod(side.stop - side.start for side in box)


def _mean(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors).mean(0)
