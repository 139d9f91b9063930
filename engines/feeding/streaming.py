"""Streamed (`datasets.IterableDataset`) training data, which resumes from a saved state instead of a position.

Every rank walks the whole stream and transforms only its own samples. The state is then the same on all ranks, so a
run can resume on any process count.
"""

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from engines.config import Config
from engines.errors import UserError, describe
from engines.feeding.plan import Slot, SlotSampler
from engines.runtime.batches import Loaded
from engines.runtime.loaders import Loader, loader_options
from engines.runtime.ranks import Ranks
from engines.runtime.seeding import derive_seed, seed_host
from engines.streams import Stream


class StreamingReader:
    size = None

    def __init__(self, name: str, stream: Stream, config: Config) -> None:
        if not hasattr(stream.dataset, "load_state_dict"):
            raise UserError(
                f"The iterable dataset of stream '{name}' cannot resume. Give it state_dict() and load_state_dict(), "
                "or wrap it with datasets.IterableDataset.from_generator."
            )
        self.name, self.stream, self.config = name, stream, config
        self.sources = {"": (stream.dataset, 1.0)}

    def sample_names(self, slot: Slot) -> list[str]:
        return [f"streamed sample {position}" for position in range(slot.start, slot.stop)]

    def loader(self, ranks: Ranks, sampler: SlotSampler, resume_state: Any) -> Loader:
        # Not prepared: Accelerate would shard the stream, or read it on rank 0 alone. Several workers would shard it
        # too, and the order would then depend on their number.
        train = self.config.train
        options = loader_options(ranks.device, min(train.num_workers, 1), train.prefetch)
        return Loader(DataLoader(_Walk(self, sampler, ranks.index, resume_state), batch_size=None, **options))


class _Walk(IterableDataset[Loaded]):
    def __init__(self, reader: StreamingReader, sampler: SlotSampler, rank: int, resume_state: Any) -> None:
        self._reader, self._sampler, self._rank = reader, sampler, rank
        self._dataset = copy.deepcopy(reader.stream.dataset)
        self._resume_state = resume_state
        self._pass = resume_state["pass"] if resume_state else 0

    def __iter__(self) -> Iterator[Loaded]:
        sampler, rows = self._sampler, self._rows()
        for step in sampler.steps:
            start, stop = sampler.batching.span(step)
            slots = sampler.batching.slots(step, sampler.ranks, sampler.lockstep)[self._rank :: sampler.ranks]
            try:
                step_rows = {}
                for position in range(start, stop):
                    seed_host(self._seed("row", position))
                    step_rows[position] = next(rows)
                loaded = [self._load(slot, step_rows) for slot in slots]
            except Exception as error:
                failure = (
                    f"Cannot read stream '{self._reader.name}' at samples {start} to {stop - 1}: {describe(error)}"
                )
                loaded = [Loaded(slot, failure=failure) for slot in slots]
            loaded[-1].resume_state = {"pass": self._pass, "dataset": self._dataset.state_dict()}
            yield from loaded

    def _rows(self) -> Iterator[Any]:
        resuming = self._resume_state is not None
        while True:
            if not resuming:  # a dataset keeps returning to a loaded state, so each pass takes a fresh copy
                self._dataset = copy.deepcopy(self._reader.stream.dataset)
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(self._pass)
            if resuming:
                self._dataset.load_state_dict(self._resume_state["dataset"])
            empty = not resuming
            for row in self._dataset:
                empty = False
                yield row
            if empty:
                raise UserError("it is empty.")
            self._pass, resuming = self._pass + 1, False

    def _load(self, slot: Slot, rows: dict[int, Any]) -> Loaded:
        stream, samples = self._reader.stream, []
        for position in range(slot.start, slot.stop):
            seed_host(self._seed("sample", position))
            samples.append(stream.transform(copy.copy(rows[position])) if stream.transform else rows[position])
        return Loaded(slot, stream.collate(samples) if samples else None)

    def _seed(self, purpose: str, position: int) -> int:
        return derive_seed(self._reader.config.seed, purpose, self._reader.name, position)
