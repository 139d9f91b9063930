"""Plausible variants of one image: deform it at random, then let the network recover without a condition."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from data.deform.grids import carry_field, carry_image
from data.deform.scans import Scan
from data.deform.transforms import Transform
from data.formats.scans import Grid
from funcs.deform.registration import repeated_text
from funcs.deform.settings import DeformSettings
from models.deform.diffusion import evenly_spaced_times, recover
from models.deform.fields import axis_lengths, unfolded
from models.deform.network import TIME_STEPS


@torch.no_grad()
def draw_variants(
    network: nn.Module, scan: Scan, settings: DeformSettings, text: NDArray[np.float32] | None = None
) -> Iterator[Transform]:
    """The settings' count of transforms of the scan onto its own grid, drawn from torch's global generator."""
    variants, device = settings.inference.variants, next(network.parameters()).device
    values, source = _shown_part(scan, len(settings.grid.shape))
    grid = settings.grid.around(source)
    image = carry_image(values, source, grid).to(device)
    times = torch.tensor(evenly_spaced_times(variants.steps), dtype=torch.long, device=device)[:, None]
    for done in range(0, variants.count, variants.batch_size):
        size = min(variants.batch_size, variants.count - done)
        images, texts = image.expand(size, *image.shape), repeated_text(text, size, device)
        start = settings.diffusion.process.draw([variants.strength] * size, grid.shape, device).total
        stride = TIME_STEPS / max(variants.steps, 1)
        fields = recover(network, images, torch.zeros_like(images), times.expand(-1, size), start, texts, stride=stride)
        for field in (fields * axis_lengths(fields)).cpu():
            field = unfolded(carry_field(field, grid, source))
            yield Transform(scan.grid, scan.grid, np.zeros(3), _through_slices(field, scan.grid))


def _shown_part(scan: Scan, dims: int) -> tuple[NDArray[np.float32], Grid]:
    """A 2D network sees the middle slice of a stack: of those with labels, if any have some."""
    if len(scan.grid.shape) == dims:
        return scan.scaled, scan.grid
    has_labels = scan.labels is not None and scan.labels.any()
    slices = np.flatnonzero((scan.labels if has_labels else scan.scaled).any(axis=(0, 1)))  # type: ignore[union-attr]
    return scan.scaled[..., slices[len(slices) // 2]].copy(), Grid(scan.grid.shape[:2], scan.grid.affine)


def _through_slices(field: Tensor, grid: Grid) -> Tensor:
    """Every slice moves alike, within its plane, so that the stack stays one organ."""
    if len(field) == len(grid.shape):
        return field
    return torch.cat([field, torch.zeros_like(field[:1])])[..., None].repeat(1, 1, 1, grid.shape[2])
