"""Reading many samples in one call, from the datasets for which that cannot change a result.

Those are tensors, arrays, `datasets` tables without a transform, and subsets of them: none draws a random number. Only
the exact types count, since a subclass may augment in its `__getitem__`.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

Read = Callable[[Sequence[int]], Any]


class BulkReader(NamedTuple):
    samples: Read  # gives `[dataset[index] for index in indices]`
    stacked: Read  # gives `default_collate` of those

    def batch(self, indices: Sequence[int], collate: Callable[[list[Any]], Any]) -> Any:
        return self.stacked(indices) if collate is default_collate else collate(self.samples(indices))


def bulk_reader(dataset: Any) -> BulkReader | None:
    """None for a dataset that has to be read one seeded sample at a time."""
    kind, one_by_one = type(dataset), partial(_one_by_one, dataset)
    if kind is Subset and (inner := bulk_reader(dataset.dataset)):
        return BulkReader(*(partial(_through, dataset.indices, len(dataset.dataset), read) for read in inner))
    if kind is TensorDataset and all(map(_is_dense, dataset.tensors)):
        return BulkReader(one_by_one, partial(_rows_of_each, dataset.tensors))
    if _is_dense(dataset):
        return BulkReader(one_by_one, partial(_rows, dataset))
    if kind is np.ndarray and dataset.dtype.kind in "biuf":
        return BulkReader(one_by_one, partial(_array_rows, dataset))
    if kind is getattr(sys.modules.get("datasets"), "Dataset", None) and _is_plain_table(dataset):
        return BulkReader(partial(_table_samples, dataset), partial(_table_batch, dataset))
    return None


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


def _one_by_one(dataset: Any, indices: Sequence[int]) -> list[Any]:
    return [dataset[index] for index in indices]


def _through(subset_indices: Sequence[int], size: int, read: Read, indices: Sequence[int]) -> Any:
    chosen = [int(subset_indices[index]) for index in indices]
    return read([index + size if -size <= index < 0 else index for index in chosen])


def _rows(tensor: Tensor, indices: Sequence[int]) -> Tensor:
    return _rows_of_each([tensor], indices)[0]


def _rows_of_each(tensors: Sequence[Tensor], indices: Sequence[int]) -> list[Tensor]:
    chosen = torch.from_numpy(np.array(indices, np.int64))  # several times quicker than torch.tensor
    return [tensor.index_select(0, chosen) if tensor.is_cpu else tensor[chosen].contiguous() for tensor in tensors]


def _array_rows(array: np.ndarray, indices: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array[list(indices)]))


def _is_plain_table(table: Any) -> bool:
    if table.format["type"] == "torch":
        return not any(_differs_in_bulk(chunk) for column in table.data.columns for chunk in column.chunks)
    return table.format["type"] is None


def _differs_in_bulk(values: Any) -> bool:
    """One missing value turns its neighbours' integers into floats, and stacking changes decoded images' strides."""
    import pyarrow as pa

    if isinstance(values, pa.ExtensionArray):
        return _differs_in_bulk(values.storage)
    if isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return bool(values.null_count) or _differs_in_bulk(values.values)
    return bool(values.null_count) or isinstance(values, pa.StructArray)


def _table_samples(table: Any, indices: Sequence[int]) -> list[Any]:
    return table.__getitems__(list(indices))


def _table_batch(table: Any, indices: Sequence[int]) -> dict[str, Any]:
    columns = table[list(indices)]
    return {name: rows if isinstance(rows, Tensor) else default_collate(list(rows)) for name, rows in columns.items()}
