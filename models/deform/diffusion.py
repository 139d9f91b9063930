"""The forward process that deforms an image, and the recovery loop that undoes it (DRDM, Zheng et al., 2026)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from models.deform.fields import compose, pull, region, resize
from models.deform.network import TIME_STEPS, Text
from models.devices import sent

SIGMA = 4e-5  # of the finest noise, in fractions of the control grid's side
NOISE_GRIDS = (8, 16, 32, 64)
JITTER = 0.08


class Deformation(NamedTuple):
    total: Tensor  # makes the network's input
    step: Tensor  # what one prediction should undo


def composition_counts(t: int) -> tuple[int, int]:
    """How many times the velocity is composed with itself for the total field and for one step."""
    return min(max(int(2 * t**1.3 / 3), 1), 200), int(t**0.6 + 1e-9)  # 32 ** 0.6 falls just short of 8 in floats


def powers(velocity: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """`velocity` composed with itself each of `counts` times, by repeated squaring."""
    results: dict[int, Tensor] = {}
    square = velocity
    for bit in range(max(counts).bit_length()):
        square = compose(square, square) if bit else square
        for count in set(counts):
            if count >> bit & 1:
                results[count] = compose(results[count], square) if count in results else square
    return [results[count] if count else torch.zeros_like(velocity) for count in counts]


@dataclass(frozen=True)
class ForwardProcess:
    """Random smooth deformations. A smaller `control_grid` is cheaper, and drops the noise that is finer than it."""

    control_grid: int = NOISE_GRIDS[-1]
    scale: float = 1.0  # DRDM's is the image's side over 128

    def draw(self, times: Sequence[int], shape: Sequence[int], device: torch.device | str = "cpu") -> Deformation:
        """One independent deformation per time, as (B,D,*shape) fractions of the side."""
        fields = []
        for t in times:
            velocity = self._velocity(len(shape), device)
            velocity = velocity + pull(JITTER * self._velocity(len(shape), device), velocity, padding="border")
            fields.append(torch.cat(powers(velocity, composition_counts(t))))
        # The rim is dropped because composition there reads beyond the grid; the side halves, so fractions double.
        centre = [slice(self.control_grid // 4, 3 * self.control_grid // 4)] * len(shape)
        both = 2 * self.scale * resize(region(torch.cat(fields), centre), shape)
        return Deformation(both[0::2], both[1::2])

    def _velocity(self, dims: int, device: torch.device | str) -> Tensor:
        grid = [self.control_grid] * dims
        velocity = torch.zeros(1, dims, *grid, device=device)
        for side in (side for side in NOISE_GRIDS if side <= self.control_grid):
            noise = sent(torch.randn(1, dims, *[side] * dims), velocity.device)  # the same draw on every device
            velocity += resize(SIGMA * NOISE_GRIDS[-1] / side * noise, grid, align_corners=False)
        return velocity


def evenly_spaced_times(count: int) -> list[int]:
    """The middles of `count` equal spans of time, descending."""
    return [int((span + 0.5) * TIME_STEPS / count) for span in reversed(range(count))]


def recover(
    network: nn.Module,
    image: Tensor,
    condition: Tensor,
    times: Tensor,
    start: Tensor | None = None,
    text: Text | None = None,
    gain: float = 1.0,
    gradient_steps: int | None = None,
    stride: float = 1.0,
) -> Tensor:
    """Compose one prediction per row of `times` (steps, B) onto `start`, and return the total field.

    Only the last `gradient_steps` keep their graphs. `stride` lengthens each prediction without telling the network.
    """
    total = start
    for index, t in enumerate(times):
        keeps_graph = gradient_steps is None or index >= len(times) - gradient_steps
        with torch.set_grad_enabled(torch.is_grad_enabled() and keeps_graph):
            # Always from the original image: repeated resampling would blur it.
            step = stride * network(image if total is None else pull(image, total), condition, t, text, gain)
            total = step if total is None else compose(total, step)
    assert total is not None, "recovery needs a start or a time"
    return total
