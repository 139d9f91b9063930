"""The matrix products of a sparse convolution: for each pair, its source's row times its kernel offset's matrix."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from models.lidar.kernel_map import PairBlock


def pair_products(
    blocks: Sequence[PairBlock],
    rows: Tensor,
    weight: Tensor | None,
    flipped: bool = False,
    outer: tuple[Tensor, Tensor] | None = None,
) -> Iterator[Tensor]:
    """Each block's (P, C_out) products, in one buffer that the next overwrites. Without a `weight`, C_out is 0.

    `flipped` takes the matrices in the opposite order. With `outer` = (partners, totals), each pair also adds the outer
    product of its target's row of `partners` and its source's row to its offset's matrix in `totals`.
    """
    products = _scratch(blocks, rows, 0 if weight is None else weight.shape[2])
    is_plain = rows.device.type == "cpu" and rows.dtype == torch.float32
    multiply = _in_numpy if is_plain and torch.get_num_threads() == 1 else _in_torch
    return multiply(blocks, rows, weight, slice(None, None, -1 if flipped else 1), outer, products)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


def _scratch(blocks: Sequence[PairBlock], like: Tensor, channels: int) -> Tensor:
    """Rows for any one block. Fresh memory for each would be paged in anew, which costs as much as filling it."""
    return like.new_empty(max((sum(block.counts) for block in blocks), default=0), channels)


def _in_torch(
    blocks: Sequence[PairBlock],
    rows: Tensor,
    weight: Tensor | None,
    order: slice,
    outer: tuple[Tensor, Tensor] | None,
    products: Tensor,
) -> Iterator[Tensor]:
    """One gather a block, because on a GPU or several threads each call is dear."""
    gathered = _scratch(blocks, rows, rows.shape[1])
    matrices = () if weight is None else weight.unbind()[order]
    totals = () if outer is None else outer[1].unbind()[order]
    for block in blocks:
        size, counts = sum(block.counts), block.counts
        parts = torch.index_select(rows, 0, block.sources, out=gathered[:size]).split_with_sizes(counts)
        outputs = products[:size].split_with_sizes(counts)
        partners = () if outer is None else outer[0].index_select(0, block.targets).T.split_with_sizes(counts, dim=1)
        for offset in (offset for offset, count in enumerate(counts) if count):
            if matrices:
                torch.mm(parts[offset], matrices[offset], out=outputs[offset])
            if totals:
                add_product(totals[offset], partners[offset], parts[offset])
        yield products[:size]


def _in_numpy(
    blocks: Sequence[PairBlock],
    rows: Tensor,
    weight: Tensor | None,
    order: slice,
    outer: tuple[Tensor, Tensor] | None,
    products: Tensor,
) -> Iterator[Tensor]:
    """One gather an offset, whose rows are then still in cache. Only NumPy's calls are cheap enough for that."""
    source, outputs = rows.detach().numpy(), products.numpy()
    # Tensor.numpy() would fix the storage's size for good, and sharding frees a weight by resizing it.
    matrices = None if weight is None else np.from_dlpack(weight.detach())[order]
    partners, totals = (None, None) if outer is None else (outer[0].detach().numpy(), outer[1].numpy()[order])
    with _thread_pools().limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
        for block in blocks:
            sources, targets = block.sources.numpy(), block.targets.numpy()
            for offset, (count, stop) in enumerate(zip(block.counts, accumulate(block.counts), strict=True)):
                if not count:
                    continue
                span = slice(stop - count, stop)
                part = source.take(sources[span], axis=0)
                if matrices is not None:
                    np.dot(part, matrices[offset], out=outputs[span])
                if partners is not None and totals is not None:
                    totals[offset] += np.dot(partners.take(targets[span], axis=0).T, part)
            yield products[: len(sources)]


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
