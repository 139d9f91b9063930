"""Streamed (iterable) training data, which has no index to resume at.

Every rank walks the whole stream and transforms only its own samples. The state is then the same on all ranks, so a
run can resume on any process count.
"""

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from engines.config import Config
from engines.errors import describe, is_out_of_memory
from engines.feeding.plan import Batching, Slot, SlotSampler
from engines.feeding.stream_rows import Rows
from engines.runtime.batches import Loaded
from engines.runtime.loaders import Loader, loader_options
from engines.runtime.ranks import Ranks
from engines.runtime.seeding import derive_seed, seed_host
from engines.streams import Stream


class StreamingReader:
    size = None

    def __init__(self, name: str, stream: Stream, config: Config) -> None:
        self.name, self.stream, self.config = name, stream, config
        self.epoch_size = stream.epoch_size
        self.sources = {"": (stream.dataset, 1.0)}

    def sample_names(self, slot: Slot) -> list[str]:
        return [f"streamed sample {position}" for position in range(slot.start, slot.stop)]

    def first(self, size: int) -> Loaded:
        """The stream's first samples as one micro-batch."""
        return next(iter(_Walk(self, SlotSampler(Batching(size, size), range(1), 1, False), 0, None)))

    def loader(self, ranks: Ranks, sampler: SlotSampler, resume_state: Any, num_workers: int) -> Loader:
        # Not prepared: Accelerate would shard the stream, or read it on rank 0 alone. Several workers would shard it
        # too, and the order would then depend on their number.
        options = loader_options(ranks.device, min(num_workers, 1), self.config.train.prefetch)
        return Loader(DataLoader(_Walk(self, sampler, ranks.index, resume_state), batch_size=None, **options))

    def seed(self, purpose: str, position: int) -> None:
        seed_host(derive_seed(self.config.seed, purpose, self.name, position))


class _Walk(IterableDataset[Loaded]):
    def __init__(self, reader: StreamingReader, sampler: SlotSampler, rank: int, resume_state: Any) -> None:
        self._reader, self._sampler, self._rank, self._resume_state = reader, sampler, rank, resume_state

    def __iter__(self) -> Iterator[Loaded]:
        sampler, reader = self._sampler, self._reader
        rows = Rows(reader.name, reader.stream.dataset, lambda position: reader.seed("row", position))
        for step in sampler.steps:
            start, stop = sampler.batching.span(step)
            slots = sampler.batching.slots(step, sampler.ranks, sampler.lockstep)[self._rank :: sampler.ranks]
            try:
                if step == sampler.steps.start and self._resume_state:
                    rows.resume(self._resume_state, start)
                step_rows = {position: rows.read(position) for position in range(start, stop)}
                loaded = [self._load(slot, step_rows) for slot in slots]
                loaded[-1].resume_state = rows.state()
            except Exception as error:
                place = f"stream '{reader.name}' at samples {start} to {stop - 1}"
                failed = (
                    Loaded.out_of_memory(None, place)
                    if is_out_of_memory(error)
                    else Loaded(None, failure=f"Cannot read {place}: {describe(error)}")
                )
                loaded = [failed] * len(slots)
            yield from loaded

    def _load(self, slot: Slot, rows: dict[int, Any]) -> Loaded:
        stream, samples = self._reader.stream, []
        for position in range(slot.start, slot.stop):
            self._reader.seed("sample", position)
            samples.append(stream.transform(copy.copy(rows[position])) if stream.transform else rows[position])
        return Loaded(slot, stream.collate(samples) if samples else None)
