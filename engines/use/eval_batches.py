"""Which samples of an evaluation set each rank scores when, and reading them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engines.errors import describe
from engines.runtime.batches import Loaded
from engines.runtime.seeding import derive_seed, seed_host
from engines.streams import sample_name
from engines.task import EvalSet


class Request(NamedTuple):
    number: int
    indices: Sequence[int]  # empty when the rank sits this round out
    counted: bool


@dataclass(frozen=True)
class Rounds:
    """A batch sampler that gives each rank one request per round. Batches are the same on any process count."""

    size: int
    scored: int  # samples, spread evenly over the set, so that a limit on a sorted set still sees every class
    per_batch: int  # not `batch_size`, which Accelerate would take for the length of each request list
    ranks: int
    working_ranks: int
    lockstep: bool  # forwards are collective, so a rank with nothing left repeats the first batch, uncounted

    def __len__(self) -> int:
        return math.ceil(self.scored / self.per_batch / self.working_ranks) * self.ranks

    def __iter__(self) -> Iterator[list[Request]]:
        for place in range(len(self)):
            round_number, rank = divmod(place, self.ranks)
            number = round_number * self.working_ranks + rank
            indices = self.batch(number) if rank < self.working_ranks else []
            yield [Request(number, indices or (self.batch(0) if self.lockstep else []), bool(indices))]

    def batch(self, number: int) -> list[int]:
        turns = range(number * self.per_batch, min((number + 1) * self.per_batch, self.scored))
        return [turn * self.size // self.scored for turn in turns]


def read_batch(name: str, eval_set: EvalSet, seed: int, request: Request) -> Loaded:
    samples = []
    for index in request.indices:
        try:
            seed_host(derive_seed(seed, "eval sample", name, index))
            samples.append(eval_set.dataset[index])
        except Exception as error:
            sample = sample_name(eval_set.dataset, index)
            return Loaded(request, failure=f"Cannot read {sample} of the evaluation set '{name}': {describe(error)}")
    return Loaded(request, eval_set.collate(samples) if samples else None)
