"""Training data: from a Task's streams to this rank's micro-batches of each step."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from engines.config import Config
from engines.errors import UserError, describe, is_out_of_memory
from engines.feeding.bulk_reading import bulk_reader
from engines.feeding.fingerprints import Fingerprint, fingerprint
from engines.feeding.ordering import Draw, Order
from engines.feeding.plan import Batching, Slot, SlotSampler, Timeline
from engines.feeding.streaming import StreamingReader
from engines.runtime.batches import Loaded
from engines.runtime.loaders import Loader, WorkerDied
from engines.runtime.ranks import Ranks, shared
from engines.runtime.seeding import SampleSeeding, derive_seed, seed_host
from engines.streams import Mix, Stream, sample_name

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
                advice = (
                    "Pass its dataset and collate_fn; the engine shuffles and batches."
                    if isinstance(dataset, DataLoader)
                    else "Give it __len__ and __getitem__, or make it a torch IterableDataset."
                )
                raise UserError(f"The training data '{source or name}' is a {type(dataset).__name__}. {advice}")
            if len(dataset) == 0:
                raise UserError(f"The training data '{source or name}' is empty. Check the task's paths and filters.")
        sizes = [len(dataset) for dataset in self._datasets]
        self.size = sum(sizes)
        self.epoch_size = min(self.size, stream.epoch_size or self.size)
        if stream.drop_last:
            batch_size = _share(config.train.batch_size, stream)
            if self.epoch_size < batch_size:
                raise UserError(
                    f"Stream '{name}' drops its last batch, but its {self.epoch_size} samples do not fill one of "
                    f"{batch_size}. Lower train.batch_size."
                )
            self.epoch_size -= self.epoch_size % batch_size
        self._order = Order(config.seed, name, sizes, [w for _, w in self.sources.values()], self.epoch_size)
        self._stream = stream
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
            if (self._bulk or self._stream.batched) and (loaded := self._read_at_once(slot)):
                return loaded
            draws = self._order.draws(slot.start, slot.stop)
            return self._seeding.read(partial(self._read, slot, draws), last_seed=draws[-1][2])
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return Loaded.out_of_memory(slot, f"the batch that starts with {self.sample_names(slot)[0]}")

    def first(self, size: int) -> Loaded:
        """The stream's first samples as one micro-batch."""
        return self(Slot(0, 0, size, 1.0))

    def _read_at_once(self, slot: Slot) -> Loaded | None:
        """None when plain data fails: reading it singly gives the same samples, and names the one at fault."""
        _, indices, seeds = self._order.columns(slot.start, slot.stop)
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
        return [self._name(source, index) for source, index, _ in self._order.draws(slot.start, slot.stop)]

    def _name(self, source: int, index: int) -> str:
        name = sample_name(self._datasets[source], index)
        return f"{self._names[source]}: {name}" if self._names[source] else name


def unreadable_message(causes: Mapping[str, str]) -> str:
    listed = "".join(f"\n  {name}: {cause}" for name, cause in list(causes.items())[:10])
    return (
        f"Cannot read {len(causes)} training sample(s):{listed}\n"
        "Repair them, or raise train.max_skipped_samples to train on stand-ins, and run the same command again."
    )


class Feeds:
    """All of a task's streams. They advance together, one batch per step."""

    def __init__(
        self,
        streams: Mapping[str, Stream],
        config: Config,
        micro_batch_size: int | None = None,
        resume_states: Mapping[str, Any] | None = None,
    ) -> None:
        if not streams:
            raise UserError("The task's streams() returned nothing to train on.")
        self._config = config
        self._loaders: list[Loader] = []
        self.readers: dict[str, SampleReader | StreamingReader] = {
            name: (StreamingReader if isinstance(stream.dataset, IterableDataset) else SampleReader)(
                name, stream, config
            )
            for name, stream in streams.items()
        }
        self._streams = streams
        train = config.train
        first_name, first = next(iter(streams.items()))
        batch_size, epoch_size = _share(train.batch_size, first), self.readers[first_name].epoch_size
        self._short_epoch: dict[str, int] = {}  # for the stream whose batches end with each epoch
        if train.steps_per_epoch or epoch_size is None:
            steps_per_epoch = train.steps_per_epoch or train.max_steps
            if steps_per_epoch is None:
                raise UserError("A streamed dataset has no length: set train.max_steps or train.steps_per_epoch.")
        else:
            steps_per_epoch = math.ceil(epoch_size / batch_size)
            if self.readers[first_name].size and epoch_size >= batch_size:
                self._short_epoch[first_name] = epoch_size
        self.timeline = Timeline(steps_per_epoch, train.max_steps or train.epochs * steps_per_epoch)
        self.batch_size = train.batch_size
        self.split_into(micro_batch_size or self.batch_size)
        self.resume_states = dict(resume_states or {})  # of streamed datasets, as of the last finished step

    def split_into(self, micro_batch_size: int) -> None:
        self.micro_batch_size, batch_size = micro_batch_size, self.batch_size
        self.batchings = {
            name: Batching(_share(batch_size, stream), _share(micro_batch_size, stream), self._short_epoch.get(name))
            for name, stream in self._streams.items()
        }

    def split_alike(self, names: Sequence[str]) -> bool:
        """Whether these streams' micro-batches pair up in every step, each pair holding the same share of both."""
        return len(names) == 1 or len(set().union(*(self.batchings[name].shares() for name in names))) == 1

    def first_micro_batches(self) -> dict[str, Loaded]:
        """One full micro-batch of each stream, read on the spot, for a rehearsal."""
        sizes = {name: min(each.batch_size, each.micro_batch_size) for name, each in self.batchings.items()}
        return {name: reader.first(sizes[name]) for name, reader in self.readers.items()}

    def fingerprints(self) -> dict[str, Fingerprint]:
        found = {}
        for name, reader in self.readers.items():
            for source, (dataset, weight) in reader.sources.items():
                parts = fingerprint(dataset, self._config.train.num_workers > 0)
                found[f"{name}/{source}" if source else name] = parts | ({"weight": weight} if source else {})
        return found

    def steps(self, ranks: Ranks, first_step: int, lockstep: bool) -> Iterator[dict[str, list[Loaded]]]:
        """This rank's micro-batches of each stream, for each step from `first_step` on."""
        steps = range(first_step, self.timeline.total_steps)
        sources = {
            name: self._open(name, ranks, SlotSampler(batching, steps, ranks.count, lockstep))
            for name, batching in self.batchings.items()
        }
        for step in steps:
            try:
                loaded = {
                    name: list(islice(source, self.batchings[name].slots_per_rank(step, ranks.count)))
                    for name, source in sources.items()
                }
            except WorkerDied as error:
                loaded = {name: [Loaded(None, failure=str(error), is_data_at_fault=False)] for name in sources}
            if step == first_step and ranks.count > 1:
                _require_same_streams(loaded, ranks)
            yield loaded

    def _open(self, name: str, ranks: Ranks, sampler: SlotSampler) -> Iterator[Loaded]:
        reader, train = self.readers[name], self._config.train
        if isinstance(reader, StreamingReader):
            loader = reader.loader(ranks, sampler, self.resume_states.get(name))
        else:
            loader = Loader.prepared(ranks, reader, sampler, train.num_workers, train.prefetch)
        self._loaders.append(loader)
        return iter(loader)

    def finish_step(self, loaded: Mapping[str, list[Loaded]]) -> None:
        for name, micro_batches in loaded.items():
            if micro_batches[-1].resume_state is not None:
                self.resume_states[name] = micro_batches[-1].resume_state

    def close(self) -> None:
        while self._loaders:
            self._loaders.pop().close()


def _require_same_streams(loaded: Mapping[str, list[Loaded]], ranks: Ranks) -> None:
    """Collective. Each rank keeps its own part of a streamed batch, so a stream that shards itself would lose data."""
    found = ranks.gather({name: (items[-1].resume_state or {}).get("checksum") for name, items in loaded.items()})
    for name in loaded:
        if len({checksums[name] for checksums in found} - {None}) > 1:
            message = (
                f"Stream '{name}' gives each process other samples. The engine deals them out itself: remove the "
                "dataset's own sharding by rank, and seed its randomness or draw it from the global generators."
            )
            raise shared(UserError(message))


def _share(size: int, stream: Stream) -> int:
    return max(1, math.floor(size * stream.batch_share + 1e-9))  # 0.29 * 100 is just under 29
