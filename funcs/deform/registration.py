"""Registering one pair: the initial alignment, the network's recovery, and refinement."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data.deform.datasets import place_pair
from data.deform.grids import carry_field
from data.deform.pairs import Pair
from data.deform.transforms import Transform
from funcs.deform.refinement import refine
from funcs.deform.settings import DeformSettings
from models.deform.diffusion import evenly_spaced_times, recover
from models.deform.fields import axis_lengths
from models.deform.network import DeformationNet, Text


def register(
    network: DeformationNet, pair: Pair, settings: DeformSettings, text: NDArray[np.float32] | None = None
) -> dict[str, Transform]:
    """The transform after each stage: `unregistered` (the initial alignment alone), `network` and `final`."""
    device = next(network.parameters()).device
    aligned = torch.zeros(len(pair.fixed.grid.shape), *pair.fixed.grid.shape)
    recovered = _recovered_field(network, pair, settings, text, device) if settings.network_steps else aligned
    final = refine(pair, recovered, settings.refine, device) if settings.refine.steps else recovered
    fields = {"unregistered": aligned, "network": recovered, "final": final}
    return {stage: Transform(pair.fixed.grid, pair.moving.grid, pair.shift, field) for stage, field in fields.items()}


def repeated_text(vector: NDArray[np.float32] | None, count: int, device: torch.device) -> Text | None:
    if vector is None:
        return None
    vectors = torch.as_tensor(vector, device=device).expand(count, -1)
    return Text(vectors, torch.ones(count, dtype=torch.bool, device=device))


@torch.no_grad()
def _recovered_field(
    network: DeformationNet,
    pair: Pair,
    settings: DeformSettings,
    text: NDArray[np.float32] | None,
    device: torch.device,
) -> Tensor:
    fixed, moving = place_pair(pair, settings.grid).to(device)[:, None, None]
    times = torch.tensor(evenly_spaced_times(settings.network_steps), device=device)[:, None]
    field = recover(network, moving, fixed, times, text=repeated_text(text, 1, device), gain=settings.registration.gain)
    return carry_field((field * axis_lengths(field))[0].cpu(), settings.grid.around(pair.fixed.grid), pair.fixed.grid)
