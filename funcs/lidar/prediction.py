"""From a scan to one class per point."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from data.lidar.batches import Batch, collate
from data.lidar.label_maps import LabelMap
from data.lidar.scan import Piece, Scan
from funcs.lidar.networks import to_batch
from funcs.lidar.settings import LidarSettings
from models.lidar.cenet import neighbour_vote

# Test-time augmentation, as (yaw in eighths of π, scale). Fixed, so that results repeat.
TTA_TURNS = (
    (0, 1.0), (1, 0.95), (-1, 1.05), (2, 1.025), (-2, 0.975), (6, 0.96), (-6, 1.04), (7, 1.01), (-7, 0.99), (8, 1.0),
)  # fmt: skip
_HIGHEST_GROUND = 3.0  # metres above the estimated terrain
_CELLS_PER_FORWARD = 300_000  # points or pixels; scans share a forward up to this many


class Labeller(Protocol):
    """What evaluation and inference need of the task."""

    settings: LidarSettings
    facts: dict[str, Any]

    @property
    def label_map(self) -> LabelMap: ...


class Prediction(NamedTuple):
    labels: NDArray[np.uint8]  # (N,) train ids
    confidence: NDArray[np.float16]  # (N,) the probability of that class; 0 where the network saw nothing

    @classmethod
    def blank(cls, points: int) -> "Prediction":
        return cls(np.ones(points, np.uint8), np.zeros(points, np.float16))


def predict(
    model: nn.Module, settings: LidarSettings, classes: Sequence[str], piece: Piece, tta: bool = False
) -> NDArray[np.uint8]:
    """A train id in 1..K for each point that the piece owns.

    Non-finite and absurdly distant points stay out of the network. The benchmarks' formats have no "unknown", so they
    take the scan's commonest class.
    """
    return predict_each(model, settings, classes, [piece], tta)[0].labels


def predict_each(
    model: nn.Module, settings: LidarSettings, classes: Sequence[str], pieces: Sequence[Piece], tta: bool = False
) -> list[Prediction]:
    """`predict` for pieces that may share a forward."""
    usable = [piece.scan.usable() for piece in pieces]
    scans = [piece.scan.select(rows) for piece, rows in zip(pieces, usable, strict=True) if rows.any()]
    totals = list(_probabilities(model, settings, classes, scans))
    for eighths, scale in TTA_TURNS[1:] if tta else ():
        turned = [scan.moved(eighths * math.pi / 8, scale) for scan in scans]
        for total, more in zip(totals, _probabilities(model, settings, classes, turned), strict=True):
            total += more
    if settings.dataset == "las" and settings.las.above_terrain and "ground" in classes:
        # A window of nothing but flat roof looks like ground to the network, and the terrain knows better.
        for total, scan in zip(totals, scans, strict=True):
            total[:, classes.index("ground")] *= torch.from_numpy(scan.xyz[:, 2] < _HIGHEST_GROUND).to(total.device)
    results = []
    for piece, rows in zip(pieces, usable, strict=True):
        labels, confidence = Prediction.blank(len(rows))
        if rows.any():
            best = totals.pop(0).max(dim=1)
            found = best.indices.cpu().numpy() + 1
            confidence[rows] = best.values.cpu().numpy() / (len(TTA_TURNS) if tta else 1)
            labels[:] = np.bincount(found).argmax()
            labels[rows] = found
        results.append(Prediction(labels[piece.own], confidence[piece.own]))
    return results


def class_counts(labels: NDArray[np.uint8], label_map: LabelMap) -> dict[str, int]:
    """Of the classes present among these train ids."""
    counts = np.bincount(labels, minlength=len(label_map.names) + 1)[1:].tolist()
    return {name: count for name, count in zip(label_map.names, counts, strict=True) if count}


def _probabilities(
    model: nn.Module, settings: LidarSettings, classes: Sequence[str], scans: Sequence[Scan]
) -> Iterator[Tensor]:
    """For each scan (N, K), without the ignored class."""
    device, wanted = next(model.parameters()).device, settings.inference
    for group in _groups(settings, scans):
        batch = collate([sample for _, sample in group])
        inputs = {name: tensor.to(device) for name, tensor in batch.inputs.items()}
        logits = model(**inputs).main[:, 1:].float().movedim(1, -1)
        bias = logits.new_tensor([wanted.class_bias.get(name, 0) for name in classes])
        by_scan = (logits + bias).softmax(dim=-1).split([len(sample.targets) for _, sample in group])
        for (scan, sample), probabilities in zip(group, by_scan, strict=True):
            point_cells = sample.point_cells.to(device)
            if settings.model.name == "cenet" and wanted.range_vote:
                yield _voted(probabilities[0], point_cells, torch.from_numpy(scan.range).to(device))
            else:
                yield probabilities.flatten(0, -2)[point_cells]


def _groups(settings: LidarSettings, scans: Sequence[Scan]) -> Iterator[list[tuple[Scan, Batch]]]:
    group: list[tuple[Scan, Batch]] = []
    filled = 0
    for scan in scans:
        sample = to_batch(settings, scan)
        size = max(len(scan), sample.inputs["image"][0, 0].numel() if "image" in sample.inputs else 0)
        if group and filled + size > _CELLS_PER_FORWARD:
            yield group
            group, filled = [], 0
        group.append((scan, sample))
        filled += size
    if group:
        yield group


def _voted(probabilities: Tensor, point_pixels: Tensor, point_ranges: Tensor) -> Tensor:
    """From (H, W, K) to (N, K)."""
    pixel_ranges = point_ranges.new_full(probabilities.shape[:2], torch.inf)
    pixel_ranges.view(-1).scatter_reduce_(0, point_pixels, point_ranges, "amin")
    return neighbour_vote(probabilities, pixel_ranges, point_pixels, point_ranges)
