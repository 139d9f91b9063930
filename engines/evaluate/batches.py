"""Which samples of an evaluation set each rank scores when, and reading them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from engines.errors import describe, is_out_of_memory
from engines.feeding.bulk_reading import bulk_reader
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

    indices: Sequence[int]  # of the set's samples
    scored: int  # samples, spread evenly over the set, so that a limit on a sorted set still sees every class
    per_batch: int  # not `batch_size`, which Accelerate would take for the length of each request list
    ranks: int
    working_ranks: int
    lockstep: bool  # forwards are collective, so a rank with nothing left repeats the first batch, uncounted
    listed: Sequence[list[int]] | None = None  # a batch sampler's own batches

    @property
    def count(self) -> int:
        return len(self.listed) if self.listed else math.ceil(self.scored / self.per_batch)

    def __len__(self) -> int:
        return math.ceil(self.count / self.working_ranks) * self.ranks

    def __iter__(self) -> Iterator[list[Request]]:
        for place in range(len(self)):
            round_number, rank = divmod(place, self.ranks)
            number = round_number * self.working_ranks + rank
            indices = self.batch(number) if rank < self.working_ranks else []
            yield [Request(number, indices or (self.batch(0) if self.lockstep else []), bool(indices))]

    def batch(self, number: int) -> list[int]:
        if self.listed:
            return self.listed[number] if number < len(self.listed) else []
        turns = range(number * self.per_batch, min((number + 1) * self.per_batch, self.scored))
        return [self.indices[turn * len(self.indices) // self.scored] for turn in turns]


class SetReader:
    """Answers a request, in a loader worker or in the main process."""

    def __init__(self, name: str, eval_set: EvalSet, seed: int) -> None:
        self._name, self._set, self._seed = name, eval_set, seed
        self._bulk = bulk_reader(eval_set.dataset)

    def __call__(self, request: Request) -> Loaded:
        if not request.indices:
            return Loaded(request)
        try:
            return self._at_once(request) or self._one_by_one(request)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            first = sample_name(self._set.dataset, request.indices[0])
            failure = (
                f"Ran out of memory while reading the batch that starts with {first} of the evaluation set "
                f"'{self._name}'. Lower eval.batch_size or eval.num_workers, and run the same command again."
            )
            return Loaded(request, failure=failure, is_data_at_fault=False)

    def _at_once(self, request: Request) -> Loaded | None:
        if self._bulk:
            self._seed_for(request.indices[-1])  # what a collate function finds after samples that were read singly
            with suppress(Exception):  # reading singly names the sample at fault
                return Loaded(request, self._bulk.batch(request.indices, self._set.collate))
        return None

    def _one_by_one(self, request: Request) -> Loaded:
        samples = []
        for index in request.indices:
            try:
                self._seed_for(index)
                samples.append(self._set.dataset[index])
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                place = f"{sample_name(self._set.dataset, index)} of the evaluation set '{self._name}'"
                return Loaded(request, failure=f"Cannot read {place}: {describe(error)}")
        return Loaded(request, self._set.collate(samples))

    def _seed_for(self, index: int) -> None:
        seed_host(derive_seed(self._seed, "eval sample", self._name, index))
