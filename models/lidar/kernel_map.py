"""Kernel maps: which input site feeds which output site through which weight, laid out for fast convolution."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from models.lidar.sorting import stable_order

# Pairs handled at a time. A block costs a call per kernel offset, and on a CPU a much larger one leaves the cache.
CPU_BLOCK_PAIRS = 20_000
GPU_BLOCK_PAIRS = 2**21


class PairBlock(NamedTuple):
    """Every pair that ends in one run of target sites, grouped by kernel offset."""

    rows: slice  # the target sites
    sources: Tensor  # (P,)
    targets: Tensor  # (P,)
    counts: list[int]  # pairs of each kernel offset
    by_target: Tensor  # (P,) positions in this block, ordered by target
    starts: Tensor  # (rows,) where each target begins in `by_target`


class KernelMap:
    """The pairs of a convolution, shared by all layers with that kernel on those sites.

    `pairs[k]` is (sources, targets) for weight `k`. The weight `centre` joins each site to itself, and lists no pairs.
    In a `symmetric` map, weights k and K-1-k hold the same pairs in opposite directions.
    """

    def __init__(
        self,
        pairs: Sequence[tuple[Tensor, Tensor]],
        num_sources: int,
        num_targets: int,
        centre: int | None = None,
        symmetric: bool = False,
    ) -> None:
        self.pairs = pairs
        self.num_sources = num_sources
        self.num_targets = num_targets
        self.centre = centre
        self.symmetric = symmetric
        self.num_pairs = sum(len(sources) for sources, _ in pairs) + (0 if centre is None else num_targets)

    def finish(self, device_type: str) -> None:
        """Lay out now what a forward and a backward pass on that device need, and drop `pairs`."""
        self.blocks = _blocks(self.pairs, self.num_targets, device_type)
        if not self.symmetric:
            self.reverse_blocks = _blocks([pair[::-1] for pair in self.pairs], self.num_sources, device_type)
        self.pairs = ()

    @cached_property
    def blocks(self) -> list[PairBlock]:
        return _blocks(self.pairs, self.num_targets)

    @cached_property
    def reverse_blocks(self) -> list[PairBlock]:
        """The same pairs, from targets to sources."""
        return _blocks([pair[::-1] for pair in self.pairs], self.num_sources)


def _blocks(pairs: Sequence[tuple[Tensor, Tensor]], num_targets: int, device_type: str = "") -> list[PairBlock]:
    if not num_targets:
        return []
    sources, targets = (torch.cat(side).int() for side in zip(*pairs, strict=True))
    volume = len(pairs)
    wanted = len(targets) // (CPU_BLOCK_PAIRS if (device_type or targets.device.type) == "cpu" else GPU_BLOCK_PAIRS) + 1
    block_rows = -(-num_targets // wanted)
    num_blocks = -(-num_targets // block_rows)

    groups = torch.cat([side.int() // block_rows * volume + offset for offset, (_, side) in enumerate(pairs)])
    counts = torch.bincount(groups, minlength=num_blocks * volume).view(num_blocks, volume).tolist()
    grouped = stable_order(groups)
    sources, targets = sources.index_select(0, grouped), targets.index_select(0, grouped)
    by_target = stable_order(targets).int()
    per_target = torch.bincount(targets, minlength=num_targets)
    starts = (per_target.cumsum(0) - per_target).int()

    blocks = []
    edges = [0, *accumulate(map(sum, counts))]
    for index in range(num_blocks):
        rows, span = slice(index * block_rows, (index + 1) * block_rows), slice(edges[index], edges[index + 1])
        first = span.start
        blocks.append(
            PairBlock(rows, sources[span], targets[span], counts[index], by_target[span] - first, starts[rows] - first)
        )
    return blocks
