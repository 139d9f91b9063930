"""Sparse convolutions (Graham and van der Maaten's submanifold kind, strided and transposed) in plain PyTorch.

A block of pairs takes a gather, one matmul per kernel offset, and one segment sum. The sum is `embedding_bag`: on a
CPU it is several times faster than `index_add_`, and it needs no atomics, so results repeat on any device.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.lidar.kernel_map import KernelMap, PairBlock
from models.lidar.pair_products import add_product, pair_products
from models.lidar.sparse_grid import SparseGrid, Triple


def sparse_conv(features: Tensor, weight: Tensor, kernel_map: KernelMap, transposed: bool = False) -> Tensor:
    """(N, C_in) features and (K, C_in, C_out) weights along the map, or against it if `transposed`."""
    expected = kernel_map.num_targets if transposed else kernel_map.num_sources
    if features.shape != (expected, weight.shape[1]):
        raise ValueError(f"Expected features of shape {(expected, weight.shape[1])}, not {tuple(features.shape)}.")
    device = features.device.type
    if torch.is_autocast_enabled(device):
        features, weight = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (features, weight))
    return _SparseConv.apply(features.contiguous(), weight, kernel_map, transposed)


class _SparseConv(torch.autograd.Function):
    """Autograd would keep every gathered copy of the features; this keeps the input alone."""

    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, kernel_map: KernelMap, transposed: bool) -> Tensor:
        context.save_for_backward(features, weight)
        context.kernel_map, context.transposed = kernel_map, transposed
        output = features.new_empty(kernel_map.num_sources if transposed else kernel_map.num_targets, weight.shape[2])
        centre = None if kernel_map.centre is None else weight[kernel_map.centre]
        blocks = kernel_map.reverse_blocks if transposed and not kernel_map.symmetric else kernel_map.blocks
        flipped = transposed and kernel_map.symmetric
        for block, products in zip(blocks, pair_products(blocks, features, weight, flipped), strict=True):
            _sum_block(block, products, features, centre, output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        """The input's gradient is the convolution run backwards, and the weight's reuses its gather."""
        features, weight = context.saved_tensors
        kernel_map: KernelMap = context.kernel_map
        gradient = gradient.contiguous()
        to_features = torch.empty_like(features) if context.needs_input_grad[0] else None
        # Summed over many blocks, so never in half precision.
        wide = torch.promote_types(weight.dtype, torch.float32)
        to_weight = torch.zeros_like(weight, dtype=wide) if context.needs_input_grad[1] else None

        # A symmetric map is its own reverse, with the weights in the opposite order.
        flipped = kernel_map.symmetric and not context.transposed
        blocks = kernel_map.blocks if kernel_map.symmetric or context.transposed else kernel_map.reverse_blocks
        centre = None if kernel_map.centre is None else weight[kernel_map.centre].T
        matrices = None if to_features is None else weight.mT.contiguous()
        outer = None if to_weight is None else (features, to_weight)
        for block, products in zip(blocks, pair_products(blocks, gradient, matrices, flipped, outer), strict=True):
            if to_features is not None:
                _sum_block(block, products, gradient, centre, to_features)
        if to_weight is not None and kernel_map.centre is not None:
            add_product(to_weight[kernel_map.centre], features.T, gradient)
        return to_features, to_weight, None, None


def _sum_block(block: PairBlock, products: Tensor, features: Tensor, centre: Tensor | None, output: Tensor) -> None:
    sums = F.embedding_bag(block.by_target, products, block.starts, mode="sum")
    if centre is None:
        output[block.rows] = sums
    else:
        torch.addmm(sums, features[block.rows], centre, out=output[block.rows])


def _triple(size: int | Triple) -> Triple:
    return (size, size, size) if isinstance(size, int) else size


class _Convolution(nn.Module):
    """`weight` is (kernel volume, C_in, C_out), with offsets in row-major (x, y, z) order. There is no bias."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int | Triple, fan: int) -> None:
        super().__init__()
        self.kernel = _triple(kernel)
        volume = math.prod(self.kernel)
        bound = 1 / math.sqrt(fan * volume)
        self.weight = nn.Parameter(torch.empty(volume, in_channels, out_channels).uniform_(-bound, bound))

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[2]}, kernel={self.kernel}"


class SubmanifoldConv(_Convolution):
    """`conv3d(padding="same")`, computed at the occupied sites only."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int | Triple = 3) -> None:
        super().__init__(in_channels, out_channels, kernel, fan=in_channels)

    def forward(self, features: Tensor, grid: SparseGrid) -> Tensor:
        if self.kernel == (1, 1, 1):
            return features @ self.weight[0]
        return sparse_conv(features, self.weight, grid.submanifold_map(self.kernel))


class StridedConv(_Convolution):
    """`conv3d` with padding (kernel - 1) // 2, from the sites of `grid` to those of `output_grid(grid)`."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int | Triple = 2, stride: int | Triple = 2) -> None:
        super().__init__(in_channels, out_channels, kernel, fan=in_channels)
        self.stride = _triple(stride)

    def output_grid(self, grid: SparseGrid) -> SparseGrid:
        return grid.strided(self.kernel, self.stride)[0]

    def forward(self, features: Tensor, grid: SparseGrid) -> Tensor:
        return sparse_conv(features, self.weight, grid.strided(self.kernel, self.stride)[1])


class TransposedConv(_Convolution):
    """`conv_transpose3d` back onto `grid`, the finer sites that a `StridedConv` of the same shape started from."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int | Triple = 2, stride: int | Triple = 2) -> None:
        super().__init__(in_channels, out_channels, kernel, fan=out_channels)
        self.stride = _triple(stride)

    def forward(self, features: Tensor, grid: SparseGrid) -> Tensor:
        return sparse_conv(features, self.weight, grid.strided(self.kernel, self.stride)[1], transposed=True)
