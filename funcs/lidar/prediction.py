"""From a scan to one class per point."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from data.lidar.scan import Piece, Scan
from funcs.lidar.networks import to_view
from funcs.lidar.settings import LidarSettings
from models.lidar.cenet import neighbour_vote

# Test-time augmentation, as (yaw in eighths of π, scale). Fixed, so that results repeat.
TTA_VIEWS = (
    (0, 1.0), (1, 0.95), (-1, 1.05), (2, 1.025), (-2, 0.975), (6, 0.96), (-6, 1.04), (7, 1.01), (-7, 0.99), (8, 1.0),
)  # fmt: skip


def predict(
    model: nn.Module, settings: LidarSettings, classes: Sequence[str], piece: Piece, tta: bool = False
) -> NDArray[np.uint8]:
    """A train id in 1..K for each point that the piece owns.

    Non-finite and absurdly distant points stay out of the network. The benchmarks' formats have no "unknown", so they
    take the scan's commonest class.
    """
    usable = piece.scan.usable()
    labels = np.ones(len(usable), np.uint8)
    if usable.any():
        scan = piece.scan.select(usable)
        total = _probabilities(model, settings, classes, scan)
        for eighths, scale in TTA_VIEWS[1:] if tta else ():
            total += _probabilities(model, settings, classes, scan.moved(eighths * math.pi / 8, scale))
        found = total.argmax(dim=1).cpu().numpy() + 1
        labels[:] = np.bincount(found).argmax()
        labels[usable] = found
    return labels[piece.own]


def _probabilities(model: nn.Module, settings: LidarSettings, classes: Sequence[str], scan: Scan) -> Tensor:
    """(N, K), without the ignored class."""
    view, device = to_view(settings, scan), next(model.parameters()).device
    inputs = {name: tensor.to(device) for name, tensor in view.inputs.items()}
    logits = model(**inputs).main[:, 1:].float().movedim(1, -1)
    probabilities = (logits + logits.new_tensor([settings.class_bias.get(name, 0) for name in classes])).softmax(dim=-1)
    point_cells = view.point_cells.to(device)
    if settings.model.name != "cenet" or not settings.range_vote:
        return probabilities.flatten(0, -2)[point_cells]
    point_ranges = torch.from_numpy(scan.range).to(device)
    pixel_ranges = point_ranges.new_full((view.targets.numel(),), torch.inf)
    pixel_ranges.scatter_reduce_(0, point_cells, point_ranges, "amin")
    return neighbour_vote(probabilities[0], pixel_ranges.view(view.targets.shape[1:]), point_cells, point_ranges)
