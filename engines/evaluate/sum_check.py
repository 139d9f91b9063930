"""Telling an eval func's sums from its batch means, which dividing by the number of samples would make nonsense of.

A sum doubles when every sample of a batch is given twice. A mean, a maximum or a ratio stays as it was.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engines.runtime.storage import jsonable


class ConstantNoise(TorchDispatchMode):
    """Every draw from torch's generators gives one value, so that a sample scores the same wherever it stands."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, torch.Tensor):
            result.fill_(0.5 if result.is_floating_point() else 0)
        return result


def sizes(totals: Mapping[str, Any]) -> dict[str, float]:
    """Of the totals that can tell: an integer is no mean, and zero doubles to itself."""
    floats = {key: value for key, value in totals.items() if getattr(value, "dtype", None) == np.float64}
    return {key: size for key, value in floats.items() if 0 < (size := float(np.abs(value).sum())) < np.inf}


def averaged(totals: Mapping[str, Any], metrics: Mapping[str, Any], num_samples: int) -> list[str]:
    """The totals that appear among the metrics divided by the number of samples."""
    return [key for key in sizes(totals) if jsonable(totals[key] / num_samples) in metrics.values()]


def batch_means(
    probe: Callable[[list[int]], Mapping[str, float]], indices: Sequence[int], keys: Collection[str]
) -> list[str]:
    """Those of `keys` that do not grow with this batch. `probe` gives the `sizes` of some samples' totals."""
    half, growth = len(indices) // 2, dict[str, float]()
    for part in (list(indices[:half]), list(indices[-half:])):  # by halves, which are known to fit in memory
        if half and not set(keys) <= growth.keys():
            once, twice = probe(part), probe(part * 2)
            growth = {key: twice.get(key, 0) / once[key] for key in keys if key in once} | growth
    return sorted(key for key, factor in growth.items() if 0.9 < factor < 1.5)
