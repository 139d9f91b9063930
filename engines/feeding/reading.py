"""Reading a micro-batch of an indexed dataset: each sample under its own seed, and a stand-in for a bad one."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from engines.config import Config
from engines.errors import UserError, describe, is_out_of_memory
from engines.feeding.bulk_reading import bulk_reader
from engines.feeding.ordering import Draw, Order
from engines.feeding.plan import Slot
from engines.runtime.batches import Loaded
from engines.runtime.seeding import SampleSeeding, derive_seed, seed_host
from engines.streams import Mix, Stream, epoch_setters, sample_name

_STAND_IN_TRIES = 100


class SampleReader:
    """Reads the micro-batches of a stream of indexed datasets. Runs in the loader's workers."""

    def __init__(self, name: str, stream: Stream, config: Config) -> None:
        mix = stream.dataset.sources if isinstance(stream.dataset, Mix) else {"": (stream.dataset, 1.0)}
        if not all(0 <= weight < math.inf for _, weight in mix.values()) or not any(w for _, w in mix.values()):
            raise UserError(f"The weights of stream '{name}' must be 0 or more, and not all 0.")
        self.sources = {source: (dataset, weight) for source, (dataset, weight) in mix.items() if weight}
        self._names = list(self.sources)
        self._datasets = [dataset for dataset, _ in self.sources.values()]
        for source, dataset in zip(self._names, self._datasets, strict=True):
            if isinstance(dataset, IterableDataset):
                raise UserError(f"A Mix cannot hold the streamed '{source}'; use datasets.interleave_datasets.")
            if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
                advice = "Give it __len__ and __getitem__, or make it a torch IterableDataset."
                raise UserError(f"The training data '{source or name}' is a {type(dataset).__name__}. {advice}")
            if len(dataset) == 0:
                raise UserError(f"The training data '{source or name}' is empty. Check the task's paths and filters.")
        sizes = [len(dataset) for dataset in self._datasets]
        self.size = sum(sizes)
        self.epoch_size = min(self.size, stream.epoch_size or self.size)
        if stream.drop_last:
            batch_size = share_of(config.train.batch_size, stream)
            if self.epoch_size < batch_size:
                raise UserError(
                    f"Stream '{name}' drops its last batch, but its {self.epoch_size} samples do not fill one of "
                    f"{batch_size}. Lower train.batch_size."
                )
            self.epoch_size -= self.epoch_size % batch_size
        self._order = Order(config.seed, name, sizes, [w for _, w in self.sources.values()], self.epoch_size)
        self._stream, self._name_of_stream, self._seed, self._sizes = stream, name, config.seed, sizes
        self._epoch, self.epoch_setters = -1, epoch_setters(*self._datasets, stream.transform, stream.collate)
        self._may_skip = config.train.max_skipped_samples > 0
        self._seeding = SampleSeeding()
        is_single = len(self._datasets) == 1
        self._bulk = bulk_reader(self._datasets[0]) if is_single else None
        if stream.batched and not self._bulk and not (is_single and hasattr(self._datasets[0], "__getitems__")):
            raise UserError(f"Stream '{name}' is batched, so it needs one dataset, with a __getitems__(indices).")

    def __call__(self, slot: Slot) -> Loaded:
        if slot.start == slot.stop:
            return Loaded(slot)
        try:
            if self.epoch_setters and slot.epoch != self._epoch and (failure := self.enter_epoch(slot.epoch)):
                return Loaded(slot, failure=failure)
            if (self._bulk or self._stream.batched) and (loaded := self._read_at_once(slot)):
                return loaded
            draws = list(zip(*self._columns(slot), strict=True))
            return self._seeding.read(partial(self._read, slot, draws), last_seed=draws[-1][2])
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return Loaded.out_of_memory(slot, f"the batch that starts with {self.sample_names(slot)[0]}")

    def enter_epoch(self, epoch: int) -> str | None:
        """Through all earlier ones, for a `set_epoch` that switches something at one of them. Returns what is wrong."""
        for number in range(self._epoch + 1 if epoch > self._epoch else 0, epoch + 1):
            seed_host(derive_seed(self._seed, "set_epoch", self._name_of_stream, number))
            for set_epoch in self.epoch_setters:
                set_epoch(number)
        self._epoch = epoch
        if [len(dataset) for dataset in self._datasets] != self._sizes:
            return (
                f"set_epoch({epoch}) changes the length of stream '{self._name_of_stream}'. Keep the dataset whole, "
                "and choose each epoch's samples in a DataLoader's batch_sampler."
            )
        return None

    def _columns(self, slot: Slot) -> list[list[Any]]:
        """Its samples' sources, indices and seeds."""
        if slot.listed is None:
            return self._order.columns(slot.start, slot.stop)
        first, indices = slot.listed
        own = indices[slot.start - first : slot.stop - first]
        return [[0] * len(own), own, self._order.seeds(slot.start, slot.stop)]

    def _read_at_once(self, slot: Slot) -> Loaded | None:
        """None when plain data fails: reading it singly gives the same samples, and names the one at fault."""
        _, indices, seeds = self._columns(slot)
        stream = self._stream
        try:
            if self._bulk and stream.collate is default_collate and not stream.transform:
                return Loaded(slot, self._bulk.stacked(indices))
            seed_host(seeds[-1])  # what a collate function finds after samples that were read singly
            samples = self._bulk.samples(indices) if self._bulk else self._datasets[0].__getitems__(indices)
            if transform := stream.transform:
                samples = list(samples)
                for place, seed in enumerate(seeds):
                    seed_host(seed)
                    samples[place] = transform(samples[place])
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if self._bulk:
                return None
            return Loaded(
                slot, failure=f"Cannot read the batch of {', '.join(self.sample_names(slot))}: {describe(error)}"
            )
        return Loaded(slot, stream.collate(samples))

    def _read(self, slot: Slot, draws: list[Draw], seed_sample: Callable[[int], None]) -> Loaded:
        samples, skipped = [], {}
        for source, index, seed in draws:
            for attempt in range(_STAND_IN_TRIES):
                try:
                    seed_sample(seed)
                    sample = self._datasets[source][index]
                    samples.append(self._stream.transform(sample) if self._stream.transform else sample)
                    break
                except Exception as error:
                    if is_out_of_memory(error):  # a stand-in would make the weights depend on memory pressure
                        raise
                    skipped[self._name(source, index)] = describe(error)
                    if not self._may_skip or attempt == _STAND_IN_TRIES - 1:
                        return Loaded(slot, failure=unreadable_message(skipped))
                    # A derived stand-in keeps batch sizes and loss weights as planned.
                    index = derive_seed(seed, "stand-in", attempt) % len(self._datasets[source])
        return Loaded(slot, self._stream.collate(samples), skipped=skipped)

    def sample_names(self, slot: Slot) -> list[str]:
        return [self._name(source, index) for source, index, _ in zip(*self._columns(slot), strict=True)]

    def _name(self, source: int, index: int) -> str:
        name = sample_name(self._datasets[source], index)
        return f"{self._names[source]}: {name}" if self._names[source] else name


def unreadable_message(causes: Mapping[str, str]) -> str:
    listed = "".join(f"\n  {name}: {cause}" for name, cause in list(causes.items())[:10])
    return (
        f"Cannot read {len(causes)} training sample(s):{listed}\n"
        "Repair them, or raise train.max_skipped_samples to train on stand-ins, and run the same command again."
    )


def share_of(size: int, stream: Stream) -> int:
    return max(1, math.floor(size * stream.batch_share + 1e-9))  # 0.29 * 100 is just under 29
