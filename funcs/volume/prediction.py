"""From a scan to a prediction on the scan's own grid, for one model or an ensemble."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data.formats.scans import Reorientation, Volume
from data.volume.cases import class_dtype
from data.volume.plan import Plan
from engines import UserError
from funcs.volume.postprocessing import clean_mask, keep_largest_piece
from funcs.volume.settings import PredictSettings
from funcs.volume.tiles import Member, tiles_of


@dataclass(frozen=True)
class Segmentation:
    classes: NDArray[Any]  # indices into the plan's label ids
    mask: NDArray[np.float32] | None  # 0..1: how surely a voxel is foreground
    probabilities: NDArray[np.float32] | None  # (classes, *shape), before post-processing


def segment(
    members: Sequence[Member],
    scan: Volume,
    settings: PredictSettings,
    device: torch.device,
    keep_probabilities: bool,
    keep_mask: bool = True,
) -> Segmentation:
    """With neither kept, one model's classes need no softmax, which is most of the time on a large scan."""
    plan, is_masked = members[0].plan, settings.postprocess == "mask"
    turn = Reorientation(scan.grid, plan.axes)
    shape = turn.grid.shape
    if keep_probabilities and (needed := 4 * plan.outputs * math.prod(shape) / 2**30) > settings.memory_gb:
        raise UserError(
            f"The probabilities of {plan.outputs} classes on {scan.grid.shape} voxels take {needed:.1f} GB. Raise "
            "task.inference.memory_gb above that, or take probabilities out of task.inference.outputs."
        )
    classes = np.empty(shape, class_dtype(plan.outputs))
    mask = np.empty(shape, np.float32) if keep_mask or is_masked else None
    probabilities = np.empty((plan.outputs, *shape), np.float32) if keep_probabilities else None
    for tiles in tiles_of(members, scan, settings, device):
        box = tiles[0].box
        if mask is None and probabilities is None and len(tiles) == 1 and not plan.region_order:
            classes[box] = tiles[0].winners().cpu().numpy()
            continue
        mean = _mean([tile.on_scan_grid().movedim(0, -1).softmax(-1) for tile in tiles]).cpu().numpy()
        classes[box] = _decided(mean, plan, is_masked)
        if mask is not None:
            mask[box] = 1 - mean[..., 0]
        if probabilities is not None:
            probabilities[:, *box] = np.moveaxis(mean, -1, 0)

    if is_masked and mask is not None:
        mask = clean_mask(mask, plan.spacing / turn.grid.spacing, turn.grid.spacing, settings.mask_opening)
        classes *= mask > 0.5
    for label in settings.single_component_labels:
        keep_largest_piece(classes, plan.label_ids.index(label))
    return Segmentation(
        turn.undo(classes), *(None if kept is None else turn.undo(kept) for kept in (mask, probabilities))
    )


def regress(
    members: Sequence[Member], scan: Volume, settings: PredictSettings, device: torch.device
) -> NDArray[np.float32]:
    """(channels, *scan.grid.shape) in the target's units; 0 outside the model's field of view."""
    turn = Reorientation(scan.grid, members[0].plan.axes)
    values = np.empty((members[0].plan.outputs, *turn.grid.shape), np.float32)
    scales = torch.tensor([member.plan.target_scales for member in members], device=device)[..., None, None, None]
    for tiles in tiles_of(members, scan, settings, device):
        scaled = [tile.on_scan_grid() * scale for tile, scale in zip(tiles, scales, strict=True)]
        values[:, *tiles[0].box] = _mean(scaled).cpu().numpy()
    return turn.undo(values)


def _decided(probabilities: NDArray[np.float32], plan: Plan, is_masked: bool) -> NDArray[Any]:
    """From (*shape, classes). Where a mask follows, it alone decides on background."""
    if not plan.region_order:
        return probabilities[..., int(is_masked) :].argmax(-1) + is_masked
    # nnU-Net's rule: each region that is more likely than not is painted over those before it.
    classes = np.zeros(probabilities.shape[:-1], np.int16)
    half = (1 - probabilities[..., 0]) / 2 if is_masked else 0.5
    for indices, label in zip(plan.structures.values(), plan.region_order, strict=True):
        classes[probabilities[..., indices].sum(-1) > half] = plan.label_ids.index(label)
    return classes


def _mean(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors).mean(0)
