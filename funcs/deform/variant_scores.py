"""The eval func of a network that makes variants: are they like real cases, and unlike their source and each other?"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from data.deform.grids import carry_image, rescaled
from data.deform.scans import Scan
from engines import EvalFunc, Metrics, Totals
from funcs.deform.losses import inverse_errors
from funcs.deform.metrics import field_scores
from funcs.deform.pictures import variants_picture
from funcs.deform.settings import DeformSettings
from funcs.deform.variants import draw_variants
from models.deform.fields import pull
from models.warping import resample_labels

PICTURED_SCANS = 3
COMPARED_VOXELS = 2**18  # about; labels are kept at this size until the whole set is known
COMPARED_CASES = 16  # that each scan is compared with


class VariantScores(EvalFunc[Any]):
    """Two variants of each scan. Label maps are compared where the working grid puts them: centred on each other."""

    def score(self, model: nn.Module, batch: Any, indices: Sequence[int]) -> Totals:
        settings: DeformSettings = self.task.settings
        wanted = replace(settings.inference, variants=replace(settings.inference.variants, count=2))
        figures, maps = [], []
        for index, scan in zip(indices, batch, strict=True):
            transforms = list(draw_variants(model, scan, replace(settings, inference=wanted)))
            cosine = {"cosine": step_cosine(model, scan, settings)}
            figures += [field_scores(transform.field) | cosine for transform in transforms]
            if scan.labels is not None and scan.labels.any():
                both = [transform.warp_labels(scan.labels) for transform in transforms]
                maps.append([_centred(labels, scan, settings) for labels in (scan.labels, *both)])
            if index < PICTURED_SCANS:
                variants_picture(scan, transforms).save(self.picture_path(f"variants_{index}"))
        return {"figures": figures, "maps": maps}

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        figures, maps = totals["figures"], totals["maps"]
        metrics = {name: float(np.mean([one[name] for one in figures])) for name in figures[0]}
        if len(maps) < 2:
            return metrics
        gaps = np.unique(np.linspace(1, len(maps) - 1, COMPARED_CASES).astype(int))
        others = [(own, maps[(index + gap) % len(maps)][0]) for index, own in enumerate(maps) for gap in gaps]
        compared = {
            "population_dice": [(own[which], other) for own, other in others for which in (1, 2)],
            "real_population_dice": [(own[0], other) for own, other in others],
            "source_dice": [(own[0], own[which]) for own in maps for which in (1, 2)],
            "mutual_dice": [(own[1], own[2]) for own in maps],
        }
        return metrics | {name: float(np.mean([_dice(*both) for both in listed])) for name, listed in compared.items()}


def step_cosine(network: nn.Module, scan: Scan, settings: DeformSettings) -> float:
    """Between a prediction and the step that it should undo, over the image's foreground: -1 is exact, 0 chance."""
    grid, times = settings.grid.around(scan.grid), [settings.inference.variants.strength] * 2
    device = next(network.parameters()).device
    total, step = settings.diffusion.process.draw(times, grid.shape, device)
    deformed = pull(carry_image(scan.scaled, scan.grid, grid).to(device).expand(2, 1, *grid.shape), total)
    prediction = network(deformed, torch.zeros_like(deformed), torch.tensor(times, device=device))
    return float(inverse_errors(prediction, step, (deformed > 0.01).float())[0].mean())


def _centred(labels: NDArray[Any], scan: Scan, settings: DeformSettings) -> NDArray[Any]:
    working = settings.grid.around(scan.grid)
    factor = (COMPARED_VOXELS / math.prod(working.shape)) ** (1 / len(working.shape))
    shape = [round(factor * side) for side in working.shape]
    grid = rescaled(working, shape, np.array(working.shape) / shape)
    return resample_labels(torch.from_numpy(labels), grid.indices_in(scan.grid), shape).numpy()


def _dice(first: NDArray[Any], second: NDArray[Any]) -> float:
    """The mean over the labels that either map has."""
    marked = (first > 0) | (second > 0)
    first, second = first[marked], second[marked]
    ids, sizes = np.unique(np.concatenate([first, second]), return_counts=True)
    shared = np.bincount(np.searchsorted(ids, first[first == second]), minlength=len(ids))
    return float((2 * shared / sizes)[ids > 0].mean()) if marked.any() else 0.0
