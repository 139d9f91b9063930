"""Training data: from a Task's streams to this rank's micro-batches of each step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from engines.config import Config
from engines.errors import UserError
from engines.feeding.data_loaders import Epochs, ListedBatching, as_stream, loader_in, worker_start
from engines.feeding.fingerprints import Fingerprint, fingerprint
from engines.feeding.plan import Batching, SlotSampler, Timeline
from engines.feeding.reading import SampleReader, share_of
from engines.feeding.streaming import StreamingReader
from engines.runtime.batches import Loaded
from engines.runtime.loaders import Loader, WorkerDied
from engines.runtime.ranks import Ranks, shared
from engines.runtime.reads import state_of
from engines.streams import datasets_in


class Feeds:
    """All of a task's streams and DataLoaders. They advance together, one batch per step."""

    def __init__(
        self,
        streams: Mapping[str, Any],
        config: Config,
        micro_batch_size: int | None = None,
        resume_states: Mapping[str, Any] | None = None,
        num_workers: int = 0,
    ) -> None:
        if not isinstance(streams, Mapping) or not streams:
            raise UserError("The task's streams() must return a dict, such as {'train': a Stream or a DataLoader}.")
        self._streams = {name: as_stream(name, given) for name, given in streams.items()}
        self._given = {name: loader for name, given in streams.items() if (loader := loader_in(given)) is not None}
        self.epochs = {
            name: Epochs(name, loader, config.seed)
            for name, loader in self._given.items()
            if not isinstance(loader.dataset, IterableDataset)
        }
        sizes = {
            name: self.epochs[name].batch_size if name in self.epochs else each.batch_size
            for name, each in self._given.items()
        }
        self.batch_size: int = sizes.get(next(iter(streams))) or config.train.batch_size
        for name, size in sizes.items():
            self._streams[name] = replace(self._streams[name], batch_share=(size or 1) / self.batch_size)
        # A DataLoader says how many workers it can take, so the device's default does not apply to it.
        usual = max((loader.num_workers for loader in self._given.values()), default=num_workers)
        self._workers = usual if config.train.num_workers is None else config.train.num_workers
        self._config = config = replace(config, train=replace(config.train, batch_size=self.batch_size))
        self.readers: dict[str, SampleReader | StreamingReader] = {
            name: (StreamingReader if isinstance(each.dataset, IterableDataset) else SampleReader)(name, each, config)
            for name, each in self._streams.items()
        }
        self._short_epoch: dict[str, int] = {}  # for the stream whose batches end with each epoch
        self.timeline = self._timeline(next(iter(streams)))
        self.split_into(micro_batch_size or self.batch_size)
        self.resume_states = dict(resume_states or {})  # of streamed datasets, as of the last finished step
        self._loaders: list[Loader] = []
        self._samplers_at_start = self._samplers_state()

    def _timeline(self, first: str) -> Timeline:
        train, reader = self._config.train, self.readers[first]
        batch_size = share_of(train.batch_size, self._streams[first])
        if train.steps_per_epoch or reader.epoch_size is None:
            steps_per_epoch = train.steps_per_epoch or train.max_steps
            if steps_per_epoch is None:
                raise UserError("A streamed dataset has no length: set train.max_steps or train.steps_per_epoch.")
        elif epochs := self.epochs.get(first):
            ends = epochs.ends(steps=train.max_steps) if train.max_steps else epochs.ends(train.epochs)
            return Timeline(ends[0], train.max_steps or ends[train.epochs - 1], () if epochs.is_even else tuple(ends))
        else:
            steps_per_epoch = math.ceil(reader.epoch_size / batch_size)
            if reader.size and reader.epoch_size >= batch_size:
                self._short_epoch[first] = reader.epoch_size
        return Timeline(steps_per_epoch, train.max_steps or train.epochs * steps_per_epoch)

    def split_into(self, micro_batch_size: int) -> None:
        self.micro_batch_size = micro_batch_size
        self.batchings: dict[str, Batching | ListedBatching] = {
            name: ListedBatching(self.epochs[name], share_of(micro_batch_size, each))
            if name in self.epochs
            else Batching(
                share_of(self.batch_size, each), share_of(micro_batch_size, each), self._short_epoch.get(name)
            )
            for name, each in self._streams.items()
        }

    def split_alike(self, names: Sequence[str]) -> bool:
        """Whether these streams' micro-batches pair up in every step, each pair holding the same share of both."""
        return len(names) == 1 or len(set().union(*(self.batchings[name].shares() for name in names))) == 1

    def first_micro_batches(self) -> dict[str, Loaded]:
        """One full micro-batch of each stream, read on the spot, for a rehearsal."""
        slots = {name: each.slots(0, 1, False)[0] for name, each in self.batchings.items()}
        return {
            name: reader(slots[name]) if isinstance(reader, SampleReader) else reader.first(slots[name].stop)
            for name, reader in self.readers.items()
        }

    def fingerprints(self) -> dict[str, Fingerprint]:
        found = {}
        for name, reader in self.readers.items():
            for source, (dataset, weight) in reader.sources.items():
                parts = fingerprint(dataset, self._workers > 0, worker_start(self._given.get(name)))
                parts |= {"order": self.epochs[name].order} if name in self.epochs else {}
                found[f"{name}/{source}" if source else name] = parts | ({"weight": weight} if source else {})
        return found

    @contextmanager
    def unchanged_by(self, hook: str, *aside: object) -> Iterator[None]:
        """A change to a dataset would come late, miss the workers, and be forgotten on resume."""
        owners = {name: (each.dataset, each.transform, each.collate) for name, each in self._streams.items()}
        before = {name: state_of(each, aside) for name, each in owners.items()}
        yield
        for name in (name for name, each in owners.items() if state_of(each, aside) != before[name]):
            raise UserError(
                f"{hook} changes the data of stream '{name}', which loader workers and a resumed run would not see. "
                "Make the change in a set_epoch(epoch) method of the dataset, which the engine calls."
            )
        self.require_same_samplers()

    def _samplers_state(self) -> dict[str, Any]:
        return {
            name: state_of(each.samplers, list(datasets_in(each.loader.dataset))) for name, each in self.epochs.items()
        }

    def require_same_samplers(self) -> None:
        for name in (name for name, state in self._samplers_state().items() if state != self._samplers_at_start[name]):
            raise UserError(
                f"The task changes the sampler of '{name}' while it trains, which a resumed run could not repeat. Let "
                "the order depend on the epoch alone, in a set_epoch(epoch) method, which the engine calls."
            )

    def steps(self, ranks: Ranks, first_step: int, lockstep: bool) -> Iterator[dict[str, list[Loaded]]]:
        """This rank's micro-batches of each stream, for each step from `first_step` on."""
        steps = range(first_step, self.timeline.total_steps)
        sources = {
            name: self._open(name, ranks, SlotSampler(batching, steps, ranks.count, lockstep, self._epoch_source(name)))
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

    def _epoch_source(self, name: str) -> Timeline | None:
        """A DataLoader's dataset is told the loader's own epoch, and a Stream's the run's."""
        return self.timeline if getattr(self.readers[name], "epoch_setters", None) and name not in self.epochs else None

    def _open(self, name: str, ranks: Ranks, sampler: SlotSampler) -> Iterator[Loaded]:
        reader, train = self.readers[name], self._config.train
        if isinstance(reader, StreamingReader):
            loader = reader.loader(ranks, sampler, self.resume_states.get(name), self._workers)
        else:
            loader = Loader.prepared(
                ranks,
                reader,
                sampler,
                self._workers,
                train.prefetch,
                worker_start(self._given.get(name)),
            )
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
