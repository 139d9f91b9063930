"""Plausible variants of one image: deform it at random, then let the network recover without a condition."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from data.deform.grids import carry_field, carry_image
from data.deform.scans import Scan
from data.deform.transforms import Transform
from funcs.deform.registration import repeated_text
from funcs.deform.settings import DeformSettings
from models.deform.diffusion import ForwardProcess, recover
from models.deform.fields import axis_lengths
from models.deform.network import TIME_STEPS, DeformationNet


@torch.no_grad()
def draw_variants(
    network: DeformationNet, scan: Scan, settings: DeformSettings, text: NDArray[np.float32] | None = None
) -> Iterator[Transform]:
    """The settings' count of transforms of the scan onto its own grid, drawn from torch's global generator."""
    variants, device = settings.inference.variants, next(network.parameters()).device
    grid = settings.grid.around(scan.grid)
    image = carry_image(scan.scaled, scan.grid, grid).to(device)
    process = ForwardProcess(settings.diffusion.control_grid)
    for done in range(0, variants.count, variants.batch_size):
        size = min(variants.batch_size, variants.count - done)
        images = image.expand(size, *image.shape)
        start = process.draw([variants.strength] * size, grid.shape, device).total
        times = torch.arange(TIME_STEPS - 1, -1, -1, device=device)[:, None].expand(-1, size)
        fields = recover(network, images, torch.zeros_like(images), times, start, repeated_text(text, size, device))
        for field in (fields * axis_lengths(fields)).cpu():
            yield Transform(scan.grid, scan.grid, np.zeros(3), carry_field(field, grid, scan.grid))
