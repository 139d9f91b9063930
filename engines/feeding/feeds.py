"""Training data: from a Task's streams to this rank's micro-batches of each step."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from engines.config import Config
from engines.errors import UserError, describe
from engines.feeding.ordering import Draw, Order
from engines.feeding.plan import Batching, Slot, SlotSampler, Timeline
from engines.feeding.streaming import StreamingReader
from engines.runtime.batches import Loaded
from engines.runtime.loaders import Loader
from engines.runtime.ranks import Ranks
from engines.runtime.seeding import SampleSeeding, derive_seed
from engines.streams import Mix, Stream, sample_name

_STAND_IN_TRIES = 100


def fingerprint(dataset: Any) -> str:
    """Identifies the data without reading a sample: its size, and whatever digest comes cheaply."""
    if hasattr(dataset, "fingerprint"):
        digest = dataset.fingerprint()
    elif isinstance(dataset, TensorDataset):
        spread = [tensor[:: len(tensor) // 64 + 1].detach().cpu().flatten().clone() for tensor in dataset.tensors]
        digest = _digest(b"".join(part.view(torch.uint8).numpy().tobytes() for part in spread))
    elif isinstance(dataset, Subset):
        indices = [int(index) for index in dataset.indices[:: len(dataset) // 1024 + 1]]
        digest = _digest(f"{fingerprint(dataset.dataset)}{indices}".encode())
    else:
        digest = getattr(dataset, "_fingerprint", None)  # a `datasets.Dataset`
    size = "streamed" if isinstance(dataset, IterableDataset) else f"{len(dataset)} samples"
    return f"{size}, digest {digest}" if digest else size


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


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
            if len(dataset) == 0:
                raise UserError(f"The training data '{source or name}' is empty. Check the task's paths and filters.")
        sizes = [len(dataset) for dataset in self._datasets]
        self.size = sum(sizes)
        self._order = Order(config.seed, name, sizes, [w for _, w in self.sources.values()], stream.epoch_size)
        self._stream = stream
        self._may_skip = config.train.max_skipped_samples > 0
        self._seeding = SampleSeeding()

    def __call__(self, slot: Slot) -> Loaded:
        if slot.start == slot.stop:
            return Loaded(slot)
        draws = self._order.draws(slot.start, slot.stop)
        return self._seeding.read(partial(self._read, slot, draws), last_seed=draws[-1][2])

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

    def __init__(self, streams: Mapping[str, Stream], config: Config, micro_batch_size: int) -> None:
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
        train = config.train
        first_name, first = next(iter(streams.items()))
        self.batchings = {
            name: Batching(_share(train.batch_size, stream), _share(micro_batch_size, stream))
            for name, stream in streams.items()
        }
        batch_size = self.batchings[first_name].batch_size
        size = self.readers[first_name].size
        epoch_size = min(filter(None, (size, first.epoch_size)), default=None)
        if train.steps_per_epoch or epoch_size is None:
            steps_per_epoch = train.steps_per_epoch or train.max_steps
            if steps_per_epoch is None:
                raise UserError("A streamed dataset has no length: set train.max_steps or train.steps_per_epoch.")
        else:
            steps_per_epoch = math.ceil(epoch_size / batch_size)
            if size and epoch_size >= batch_size:
                self.batchings[first_name] = Batching(batch_size, _share(micro_batch_size, first), epoch_size)
        self.timeline = Timeline(steps_per_epoch, train.max_steps or train.epochs * steps_per_epoch)
        self.resume_states: dict[str, Any] = {}  # of streamed datasets, as of the last finished step

    def fingerprints(self) -> dict[str, str]:
        return {
            f"{name}/{source}" if source else name: fingerprint(dataset) + (f", weight {weight}" if source else "")
            for name, reader in self.readers.items()
            for source, (dataset, weight) in reader.sources.items()
        }

    def steps(self, ranks: Ranks, first_step: int, lockstep: bool) -> Iterator[dict[str, list[Loaded]]]:
        """This rank's micro-batches of each stream, for each step from `first_step` on."""
        train = self._config.train
        steps = range(first_step, self.timeline.total_steps)
        sources = {}
        for name, reader in self.readers.items():
            sampler = SlotSampler(self.batchings[name], steps, ranks.count, lockstep)
            if isinstance(reader, StreamingReader):
                loader = reader.loader(ranks, sampler, self.resume_states.get(name))
            else:
                loader = Loader.prepared(ranks, reader, sampler, train.num_workers, train.prefetch)
            self._loaders.append(loader)
            sources[name] = iter(loader)
        for step in steps:
            yield {
                name: [next(source) for _ in range(self.batchings[name].slots_per_rank(step, ranks.count))]
                for name, source in sources.items()
            }

    def finish_step(self, loaded: Mapping[str, list[Loaded]]) -> None:
        for name, micro_batches in loaded.items():
            if micro_batches[-1].resume_state is not None:
                self.resume_states[name] = micro_batches[-1].resume_state

    def close(self) -> None:
        while self._loaders:
            self._loaders.pop().close()


def _share(size: int, stream: Stream) -> int:
    return max(1, math.floor(size * stream.batch_share + 1e-9))  # 0.29 * 100 is just under 29
