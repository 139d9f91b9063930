"""Sliding-window inference with Gaussian weights and mirroring, for any part of a volume."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Network = Callable[[Tensor], Tensor]


def window_starts(side: int, window: int, overlap: float) -> list[int]:
    """Evenly spread from end to end, with at least `overlap` of a window shared between neighbours."""
    steps = math.ceil((side - window) / max(1, int(window * (1 - overlap))))
    return [round(step * (side - window) / steps) for step in range(steps + 1)] if steps else [0]


def blend_windows(
    network: Network, image: Tensor, region: Sequence[slice], window: Sequence[int], overlap: float, batch_size: int
) -> Tensor:
    """The weighted mean of the network's outputs over `region` of a (channels, Z, Y, X) image, as float32.

    Windows are laid over the whole image and only those that touch the region are run, so regions join seamlessly.
    """
    axes = [
        _axis_windows(side, length, overlap, part)
        for side, length, part in zip(image.shape[1:], window, region, strict=True)
    ]
    windows = list(itertools.product(*axes))
    total = None
    for first in range(0, len(windows), batch_size):
        batch = [list(zip(*spans, strict=True)) for spans in windows[first : first + batch_size]]
        outputs = network(torch.stack([image[:, *in_image] for in_image, *_ in batch]))
        if total is None:
            # Channels last, like the network's outputs.
            shape = [part.stop - part.start for part in region]
            total = outputs.new_zeros((*shape, outputs.shape[1]), dtype=torch.float32).movedim(-1, 0)
        for output, (_, in_window, in_region, (z, y, x)) in zip(outputs, batch, strict=True):
            weights = (z[:, None, None] * y[:, None] * x).to(total.device)
            total[:, *in_region].addcmul_(output[:, *in_window], weights)
    assert total is not None
    return total


def averaged_over_flips(network: Network, dims: Sequence[int], channels_when_x_flips: Tensor) -> Network:
    """`network`, averaged over every combination of flips along `dims` (-3 for z to -1 for x)."""
    combinations = [flips for count in range(len(dims) + 1) for flips in itertools.combinations(dims, count)]

    def flipped_back(images: Tensor, flips: tuple[int, ...]) -> Tensor:
        outputs = network(images.flip(flips)).float().flip(flips)
        return outputs[:, channels_when_x_flips] if -1 in flips else outputs

    def averaged(images: Tensor) -> Tensor:
        total = network(images).float()
        for flips in combinations[1:]:
            total += flipped_back(images, flips)
        return total / len(combinations)

    return averaged


def _axis_windows(side: int, window: int, overlap: float, part: slice) -> list[tuple[slice, slice, slice, Tensor]]:
    """For each window that touches `part`: its span in the image, the shared span in it and in `part`, and weights.

    A Gaussian factors by axis, and so does its sum over a lattice of windows: the weights can be normalised here, and
    no volume of summed weights is needed.
    """
    starts = window_starts(side, window, overlap)
    gaussian = torch.exp(-0.5 * ((torch.arange(window) - (window - 1) / 2) / (window / 8)) ** 2)
    summed = torch.zeros(side)
    for start in starts:
        summed[start : start + window] += gaussian
    spans = []
    for start in starts:
        low, high = max(start, part.start), min(start + window, part.stop)
        if low < high:
            in_window, in_part = slice(low - start, high - start), slice(low - part.start, high - part.start)
            spans.append((slice(start, start + window), in_window, in_part, gaussian[in_window] / summed[low:high]))
    return spans
