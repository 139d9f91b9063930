"""Which sample stands at each position of a stream, computed in constant time and memory.

A stream is an endless row of positions. Nothing is shuffled in memory: a block of positions is mapped to samples
when it is needed, so a set of 100 million starts and resumes as fast as a set of 1,000.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engines.runtime.seeding import derive_seed

BLOCK = 4096  # positions mapped at a time, and the resolution of a mix's weights
_SORTED_UP_TO = 1024  # a Feistel network over few bits is visibly non-uniform; sets this small are sorted instead
_FEISTEL_ROUNDS = 6

Words = NDArray[np.uint64]
Draw = tuple[int, int, int]  # source, index in that source, seed


def _hash(key: int | Words, values: int | Words) -> Words:
    """SplitMix64 (Steele, Lea and Flood, 2014) of `values` under `key`; identical on every NumPy version."""
    mixed = np.atleast_1d(np.asarray(values, np.uint64)) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(key, np.uint64)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def shuffled(key: int, size: int, positions: Words, per_pass: int) -> Words:
    """Indices below `size`. Each run of `per_pass` positions is the start of a fresh permutation."""
    passes, offsets = np.divmod(positions, np.uint64(per_pass))
    if size <= _SORTED_UP_TO:
        distinct, row = np.unique(passes, return_inverse=True)
        ranks = _hash(_hash(key, distinct)[:, None], np.arange(size, dtype=np.uint64)).argsort(axis=1)
        return ranks[row, offsets].astype(np.uint64)

    # A Feistel network permutes the numbers of 2 * half bits; reapplying it to results that are too large restricts
    # it to a permutation of 0..size-1 (cycle walking; Black and Rogaway, 2002).
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    distinct, row = np.unique(passes, return_inverse=True)
    keys = _hash(_hash(key, distinct), np.arange(_FEISTEL_ROUNDS, dtype=np.uint64)[:, None])  # (round, pass)
    indices, pending = offsets, np.arange(len(offsets))
    while pending.size:
        left, right = indices[pending] >> half, indices[pending] & mask
        for round_keys in keys[:, row[pending]] if len(distinct) > 1 else keys:
            left, right = right, left ^ (_hash(round_keys, right) & mask)
        indices[pending] = (left << half) | right
        pending = pending[indices[pending] >= size]
    return indices


def _quotas(weights: Sequence[float]) -> list[int]:
    """Each source's positions per block: at least one, and BLOCK in all."""
    exact = np.asarray(weights) / sum(weights) * BLOCK
    quotas = np.maximum(np.floor(exact), 1).astype(int)
    while (excess := quotas.sum() - BLOCK) != 0:
        if excess > 0:
            quotas[quotas.argmax()] -= 1
        else:
            quotas[(exact - quotas).argmax()] += 1
    return quotas.tolist()


class Order:
    """Positions -> draws, as a pure function of (seed, stream name)."""

    def __init__(
        self, seed: int, stream: str, sizes: Sequence[int], weights: Sequence[float], epoch_size: int | None = None
    ) -> None:
        self._key = derive_seed(seed, "order", stream)
        self._sample_key = derive_seed(seed, "sample", stream)
        self._sizes = sizes
        self._per_pass = [min(epoch_size, sizes[0])] if epoch_size and len(sizes) == 1 else sizes
        self._quotas = _quotas(weights)
        self._block_number = -1
        self._block: list[list[int]] = []  # by column: thousands of kept tuples would set off the garbage collector

    def draws(self, start: int, stop: int) -> list[Draw]:
        return list(zip(*self.columns(start, stop), strict=True))

    def columns(self, start: int, stop: int) -> list[list[int]]:
        """The draws' sources, indices and seeds."""
        number, offset = divmod(start, BLOCK)
        if number != self._block_number:
            self._block_number, self._block = number, self._map_block(number)
        columns = [column[offset : offset + stop - start] for column in self._block]
        for later in range(start - offset + BLOCK, stop, BLOCK):
            for column, more in zip(columns, self.columns(later, min(later + BLOCK, stop)), strict=True):
                column += more
        return columns

    def seeds(self, start: int, stop: int) -> list[int]:
        return _hash(self._sample_key, np.arange(start, stop, dtype=np.uint64)).tolist()

    def _map_block(self, number: int) -> list[list[int]]:
        sources, indices, times = [], [], []
        for source, (size, per_pass, quota) in enumerate(zip(self._sizes, self._per_pass, self._quotas, strict=True)):
            turns = np.arange(number * quota, (number + 1) * quota, dtype=np.uint64)
            sources.append(np.full(quota, source))
            indices.append(shuffled(derive_seed(self._key, source), size, turns, per_pass))
            # Spreading each source's turns evenly, with jitter, gives even a small batch nearly the exact mix.
            jitter = (_hash(derive_seed(self._key, source, "jitter"), turns) >> np.uint64(32)) / 2**32
            times.append((np.arange(quota) + jitter) / quota)
        order = np.concatenate(times).argsort(kind="stable")
        seeds = self.seeds(number * BLOCK, (number + 1) * BLOCK)
        return [np.concatenate(sources)[order].tolist(), np.concatenate(indices)[order].tolist(), seeds]
