"""A sparse matrix that averages rows, laid out for a quick product in both directions."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.lidar.sorting import stable_order


class _CompressedRows(NamedTuple):
    columns: Tensor
    starts: Tensor
    weights: Tensor

    def times(self, features: Tensor) -> Tensor:
        weights = self.weights.to(features.dtype)
        return F.embedding_bag(self.columns, features.contiguous(), self.starts, mode="sum", per_sample_weights=weights)


def _compress(rows: Tensor, columns: Tensor, weights: Tensor, num_rows: int) -> _CompressedRows:
    order = stable_order(rows.int())
    rows, columns, weights = (values.index_select(0, order) for values in (rows, columns, weights))
    starts = torch.searchsorted(rows, torch.arange(num_rows, device=rows.device), out_int32=True)
    return _CompressedRows(columns.int(), starts, weights)


class Transfer:
    """A fixed weighted mean: `transfer(features)[t]` averages the rows `sources[i]` for which `targets[i] == t`.

    A target with no source gets zeros.
    """

    def __init__(self, sources: Tensor, targets: Tensor, weights: Tensor, num_sources: int, num_targets: int) -> None:
        self._sources, self._targets, self._num_sources = sources, targets, num_sources
        self._weights = weights / weights.new_zeros(num_targets).index_add_(0, targets, weights)[targets]
        self.matrix = _compress(targets, sources, self._weights, num_targets)

    @cached_property
    def transpose(self) -> _CompressedRows:
        return _compress(self._sources, self._targets, self._weights, self._num_sources)

    def finish(self) -> None:
        """Lay out the backward pass now, and drop what it is made from."""
        self.__dict__ = {"matrix": self.matrix, "transpose": self.transpose}

    def __call__(self, features: Tensor) -> Tensor:
        return _Transfer.apply(features, self)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, transfer: Transfer) -> Tensor:
        context.transfer = transfer
        return transfer.matrix.times(features)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.transfer.transpose.times(gradient), None
