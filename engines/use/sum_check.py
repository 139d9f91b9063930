"""Telling an eval func's sums from its batch means, which dividing by the number of samples would make nonsense of.

A sum doubles when every sample of a batch is given twice. A mean, a maximum or a ratio stays as it was.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from engines.runtime.storage import jsonable

# (sample indices, repeat number) -> each floating-point total's size, and whether random numbers were drawn.
Probe = Callable[[Sequence[int], int], tuple[Mapping[str, float], bool]]

_FEWEST_REPEATS, _MOST_REPEATS, _SURE = 4, 32, 6  # for a func that draws noise; the last is in standard errors


def sizes(totals: Mapping[str, Any]) -> dict[str, float]:
    """Of the totals that can tell: an integer is no mean, and zero doubles to itself."""
    floats = {key: value for key, value in totals.items() if getattr(value, "dtype", None) == np.float64}
    return {key: size for key, value in floats.items() if 0 < (size := float(np.abs(value).sum())) < np.inf}


def averaged(totals: Mapping[str, Any], metrics: Mapping[str, Any], num_samples: int) -> list[str]:
    """The totals that appear among the metrics divided by the number of samples."""
    return [key for key in sizes(totals) if jsonable(totals[key] / num_samples) in metrics.values()]


def batch_means(probe: Probe, indices: Sequence[int], keys: Collection[str]) -> list[str]:
    """Those of `keys` that do not grow with this batch. No batch that is tried is larger than it."""
    half, means, undecided = len(indices) // 2, [], set(keys)
    for part in (indices[:half], indices[-half:]) if half else ():
        if undecided:
            verdicts = _verdicts(probe, list(part), undecided)
            means += [key for key, is_mean in verdicts.items() if is_mean]
            undecided -= verdicts.keys()
    return sorted(means)


def _verdicts(probe: Probe, indices: list[int], keys: Collection[str]) -> dict[str, bool]:
    """Whether each is a mean. A total that is zero on these samples is left out."""
    verdicts: dict[str, bool] = {}
    pairs: dict[str, list[tuple[float, float]]] = {key: [] for key in keys}
    for repeat in range(_MOST_REPEATS):
        (once, is_noisy), (twice, _) = probe(indices, repeat), probe(indices * 2, repeat)
        for key in keys:
            pairs[key].append((once.get(key, 0), twice.get(key, 0)))
        if is_noisy and repeat + 1 < _FEWEST_REPEATS:
            continue
        open_keys = [key for key in keys if key not in verdicts and any(single for single, _ in pairs[key])]
        for key in open_keys:
            if (verdict := _is_mean(pairs[key], is_noisy)) is not None:
                verdicts[key] = verdict
        if all(key in verdicts for key in open_keys):
            break
    return verdicts


def _is_mean(pairs: Sequence[tuple[float, float]], is_noisy: bool) -> bool | None:
    """None while noise leaves it open."""
    single, double = np.array(pairs).T
    growth = float(double.sum() / single.sum())
    if not is_noisy:
        return 0.9 < growth < 1.5
    if growth > 1.75:
        return False
    lack = 2 * single - double  # about zero for a sum
    is_sure = len(lack) >= 2 * _FEWEST_REPEATS and lack.mean() > _SURE * lack.std(ddof=1) / len(lack) ** 0.5
    return True if growth < 1.5 and is_sure else None
