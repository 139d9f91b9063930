"""A user's DataLoader, taken apart: its sampler lists the global batches, and the engine reads and deals them out.

Every rank lists an epoch's batches for itself, after `set_epoch` and under the same seeds, so the step count stays the
whole data state. Listing reads no sample.
"""

import copy
import math
import random
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from engines.errors import UserError
from engines.feeding.plan import Batching, Slot
from engines.files import digest
from engines.runtime.seeding import derive_seed, seed_host
from engines.streams import Stream, datasets_in
from engines.task import EvalSet

_EPOCH_STRIDE, _BATCH_STRIDE = 1 << 44, 1 << 20  # in positions, from which samples take their seeds
_KEPT_EPOCHS = 3  # loaders read ahead of the step, and the log looks back
# These keep nothing from one epoch to the next, except in a generator that they are given.
_PLAIN = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def loader_in(given: Any) -> DataLoader[Any] | None:
    """A DataLoader may stand for a Stream or an EvalSet, or be its dataset."""
    inner = given.dataset if isinstance(given, Stream | EvalSet) else given
    return inner if isinstance(inner, DataLoader) else None


def as_stream(name: str, given: Any) -> Stream:
    if (loader := loader_in(given)) is None:
        if not isinstance(given, Stream):
            raise UserError(f"streams() gives a {type(given).__name__} as '{name}'. Give a Stream or a DataLoader.")
        return given
    _require_plain(name, loader)
    if isinstance(given, Stream) and given != Stream(loader, transform=given.transform):
        _refuse(name, "is inside a Stream with settings of its own. Give those to the DataLoader.")
    return Stream(loader.dataset, loader.collate_fn, transform=getattr(given, "transform", None))


def worker_start(loader: DataLoader[Any] | None) -> Callable[[int], None] | None:
    return (
        partial(_init_worker, loader.worker_init_fn, loader.dataset)
        if loader is not None and loader.worker_init_fn
        else None
    )


def _init_worker(init: Callable[[int], None], dataset: Any, worker_id: int) -> None:
    """It will look for its dataset in the worker's info, which holds the engine's reader."""
    object.__setattr__(data.get_worker_info(), "dataset", dataset)
    init(worker_id)


def _refuse(name: str, cause: str) -> NoReturn:
    raise UserError(f"The DataLoader '{name}' {cause}")


def _require_plain(name: str, loader: DataLoader[Any]) -> None:
    if type(loader).__iter__ is not DataLoader.__iter__:
        _refuse(name, "iterates in its own way. Return a plain, unprepared one: the engine prepares and resumes it.")
    if loader.batch_sampler is None:
        _refuse(name, "has batch_size=None, so its batches cannot be split. Give it a batch_size or a batch_sampler.")


def _samplers(batch_sampler: Any) -> list[Any]:
    inner = getattr(batch_sampler, "sampler", None)
    return [batch_sampler, *(_samplers(inner) if inner is not None else ())]


class Epochs:
    """The batches of a DataLoader, epoch after epoch. It works on copies, and leaves the user's sampler as it is."""

    def __init__(self, name: str, loader: DataLoader[Any], seed: int) -> None:
        self.name, self.loader, self._seed = name, loader, seed
        self.samplers = samplers = _samplers(loader.batch_sampler)
        if any(getattr(sampler, "num_replicas", 1) != 1 for sampler in samplers):
            _refuse(name, "shares the samples out by rank. Leave that to the engine, and give the global batch size.")
        self.is_even = type(samplers[0]) is data.BatchSampler and hasattr(samplers[1], "__len__")
        values = [value for sampler in samplers for value in getattr(sampler, "__dict__", {}).values()]
        self.has_generator = any(isinstance(value, _GENERATORS) for value in values)
        self._is_plain = self.is_even and type(samplers[1]) in _PLAIN and not self.has_generator
        self._most_listed = max(20 * len(loader.dataset), 100_000)  # type: ignore[arg-type]
        self._listing, self._counting = self._listed_from(0), self._listed_from(0)
        self._kept: dict[int, list[list[Any]]] = {}
        first = self.batches(0)
        if not first:
            _refuse(name, "gives no batch. Check its dataset, or lower its batch size if it drops the last.")
        if not self._is_plain and first != next(self._counting):
            self.refuse_unseeded()
        self.batch_size = samplers[0].batch_size if self.is_even else max(map(len, first))
        self.order = digest(repr(first))[:16]
        self._ends = [len(first)]

    def refuse_unseeded(self) -> NoReturn:
        _refuse(
            self.name,
            "gives other batches each time, so a run could not be resumed or shared among ranks. Seed its sampler's "
            "generator, or draw from the global ones, which the engine seeds.",
        )

    def _listed_from(self, first_epoch: int) -> Iterator[list[list[Any]]]:
        try:
            datasets = {id(each): each for each in datasets_in(self.loader.dataset)}
            sampler, generator = copy.deepcopy((self.samplers[0], self.loader.generator), datasets)
        except (TypeError, RuntimeError) as error:
            _refuse(self.name, f"has a sampler that cannot be copied ({error}). Let it hold indices and numbers only.")
        for epoch in count(first_epoch):
            seed_host(derive_seed(self._seed, "sampler", self.name, epoch))
            if generator:  # as the loader itself does, which may share it with its sampler
                torch.empty((), dtype=torch.int64).random_(generator=generator)
            for each in _samplers(sampler):
                if hasattr(each, "set_epoch"):
                    each.set_epoch(epoch)
            batches, room = [], math.inf if hasattr(self.samplers[-1], "__len__") else self._most_listed
            for batch in sampler:
                batches.append([index.tolist() if hasattr(index, "tolist") else index for index in batch])
                if (room := room - len(batches[-1])) < 0:
                    _refuse(
                        self.name,
                        "seems never to end. Have its sampler stop after each epoch: the engine starts it again.",
                    )
            yield [batch for batch in batches if batch]

    def batches(self, epoch: int) -> list[list[Any]]:
        """Any sampler but torch's plain ones is run through the earlier epochs first."""
        if self._is_plain and epoch not in self._kept:
            self._keep(epoch, next(self._listed_from(epoch)))
        elif epoch < min(self._kept, default=0):
            self._listing, self._kept = self._listed_from(0), {}
        while epoch not in self._kept:
            self._keep(max(self._kept, default=-1) + 1, next(self._listing))
        return self._kept[epoch]

    def _keep(self, epoch: int, batches: list[list[Any]]) -> None:
        self._kept = dict(list(self._kept.items())[1 - _KEPT_EPOCHS :]) | {epoch: batches}

    def ends(self, epochs: int = 0, steps: int = 0) -> list[int]:
        """The steps after which its epochs end, for at least so many epochs and steps."""
        while len(self._ends) < epochs or self._ends[-1] < steps:
            steps_in_it = self._ends[0] if self.is_even else len(next(self._counting))
            if not steps_in_it:
                _refuse(self.name, f"gives no batch in epoch {len(self._ends)}. Make its sampler start anew each time.")
            self._ends.append(self._ends[-1] + steps_in_it)
        return self._ends

    def at(self, step: int) -> tuple[int, int, list[Any]]:
        """The step's epoch, the position of its first sample, and its indices."""
        ends = self.ends(steps=step + 1)
        epoch = bisect_right(ends, step)
        batches, first = self.batches(epoch), ends[epoch - 1] if epoch else 0
        if len(batches) != ends[epoch] - first:
            _refuse(
                self.name,
                f"gives {len(batches)} batches in epoch {epoch}, not {ends[epoch] - first}. For epochs of different "
                "lengths, write a batch_sampler that depends on the epoch alone.",
            )
        return epoch, epoch * _EPOCH_STRIDE + (step - first) * _BATCH_STRIDE, batches[step - first]


@dataclass(frozen=True)
class ListedBatching:
    """As `Batching`, for batches that a sampler lists."""

    epochs: Epochs
    micro_batch_size: int

    @property
    def batch_size(self) -> int:
        return self.epochs.batch_size

    def slots_per_rank(self, step: int, ranks: int) -> int:
        return len(self.slots(step, ranks, False)) // ranks

    def slots(self, step: int, ranks: int, lockstep: bool) -> list[Slot]:
        """A batch sampler's batches are all cut into as many parts, so that a budget of tokens is divided too."""
        epoch, start, indices = self.epochs.at(step)
        parts = math.ceil(self.batch_size / self.micro_batch_size)
        size = self.micro_batch_size if self.epochs.is_even else math.ceil(len(indices) / parts)
        return [
            Slot(slot.number, start + slot.start, start + slot.stop, slot.share, epoch, (start, indices))
            for slot in Batching(len(indices), size).slots(0, ranks, lockstep)
        ]

    def shares(self) -> set[tuple[float, ...]]:
        return {tuple(slot.share for slot in self.slots(step, 1, False)) for step in range(self.epochs.ends()[0])}


@dataclass(frozen=True)
class ListedSet(EvalSet):
    """An evaluation set from a DataLoader."""

    indices: tuple[int, ...] = ()  # in the set's order
    batch_size: int | None = None
    batches: list[list[int]] | None = None  # a batch sampler's own
    num_workers: int = 0
    start_worker: Callable[[int], None] | None = None


def scored_samples(eval_set: EvalSet) -> Any:
    """Its dataset, less what a DataLoader's sampler leaves out."""
    is_part = isinstance(eval_set, ListedSet) and len(eval_set.indices) < len(eval_set.dataset)
    return data.Subset(eval_set.dataset, eval_set.indices) if is_part else eval_set.dataset  # type: ignore[attr-defined]


def as_eval_set(name: str, given: Any, seed: int) -> EvalSet:
    if (loader := loader_in(given)) is None:
        if not isinstance(given, EvalSet):
            raise UserError(f"eval_sets() gives a {type(given).__name__} as '{name}'. Give an EvalSet or a DataLoader.")
        return given
    _require_plain(name, loader)
    usual = replace(
        given if isinstance(given, EvalSet) else EvalSet(None), dataset=loader.dataset, collate=loader.collate_fn
    )
    if isinstance(loader.dataset, IterableDataset) or not len(loader.dataset):  # type: ignore[arg-type]
        return usual  # which is refused as any such set is
    if loader.drop_last and len(loader.sampler) % (loader.batch_size or 1):  # type: ignore[arg-type]
        _refuse(name, "would leave the samples of its last batch unscored. Set drop_last=False.")
    epochs = Epochs(name, loader, seed)
    indices = sorted(index for batch in epochs.batches(0) for index in batch)
    if len(set(indices)) < len(indices):
        _refuse(name, "would score a sample twice. Evaluate without a sampler that repeats samples.")
    batches = None if epochs.is_even else epochs.batches(0)
    return ListedSet(
        **vars(usual),
        indices=tuple(indices),
        batch_size=loader.batch_size,
        batches=batches,
        num_workers=loader.num_workers,
        start_worker=worker_start(loader),
    )
