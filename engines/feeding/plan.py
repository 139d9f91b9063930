"""The arithmetic of a run: steps, epochs, and the stream positions of each micro-batch."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class Slot(NamedTuple):
    """One micro-batch of a step: positions start..stop-1 of a stream."""

    number: int  # within the global batch
    start: int
    stop: int
    share: float  # of the step's samples; 0 for padding
    epoch: int = 0  # for the dataset's set_epoch
    listed: tuple[int, list[Any]] | None = None  # from a sampler: the global batch's first position, and its indices


@dataclass(frozen=True)
class Batching:
    batch_size: int
    micro_batch_size: int
    epoch_size: int | None = None  # set when the stream's batches end with each epoch, the last one short

    def span(self, step: int) -> tuple[int, int]:
        if self.epoch_size is None:
            return step * self.batch_size, (step + 1) * self.batch_size
        epoch, batch = divmod(step, math.ceil(self.epoch_size / self.batch_size))
        start = epoch * self.epoch_size + batch * self.batch_size
        return start, min(start + self.batch_size, (epoch + 1) * self.epoch_size)

    def slots_per_rank(self, step: int, ranks: int) -> int:
        start, stop = self.span(step)
        return math.ceil((stop - start) / (self.micro_batch_size * ranks))

    def slots(self, step: int, ranks: int, lockstep: bool) -> list[Slot]:
        """The step's micro-batches, padded to a multiple of `ranks` so that no rank runs into the next step's data.

        Padding repeats the first micro-batch where a rank has to run a forward all the same: when it has no real one,
        or when forwards are collective (`lockstep`). Elsewhere it is empty.
        """
        start, stop = self.span(step)
        if ranks == 1 and stop - start <= self.micro_batch_size:
            return [Slot(0, start, stop, 1.0)]
        slots = []
        for number, first in enumerate(range(start, stop, self.micro_batch_size)):
            last = min(first + self.micro_batch_size, stop)
            slots.append(Slot(number, first, last, (last - first) / (stop - start)))
        if missing := -len(slots) % ranks:
            slots += [Slot(0, start, slots[0].stop if lockstep or len(slots) < ranks else start, 0.0)] * missing
        return slots

    def shares(self) -> set[tuple[float, ...]]:
        """Each way in which a step is divided among its micro-batches: a full batch's, and a short last one's."""
        last_step = math.ceil((self.epoch_size or 1) / self.batch_size) - 1
        return {tuple(slot.share for slot in self.slots(step, 1, False)) for step in (0, last_step)}


@dataclass(frozen=True)
class SlotSampler:
    """A batch sampler over all ranks' slots, from any step to the run's end. `Accelerator.prepare` deals them out."""

    batching: Any  # a Batching, or one that a sampler lists
    steps: range
    ranks: int
    lockstep: bool
    timeline: "Timeline | None" = None  # if the dataset is to be told the run's epoch

    def __iter__(self) -> Iterator[list[Slot]]:
        for step in self.steps:
            for slot in self.batching.slots(step, self.ranks, self.lockstep):
                yield [slot._replace(epoch=self.timeline.epochs_done(step)) if self.timeline else slot]


@dataclass(frozen=True)
class Timeline:
    steps_per_epoch: int
    total_steps: int
    epoch_ends: tuple[int, ...] = ()  # in steps, where a batch sampler's epochs differ in length

    def epochs_done(self, finished_steps: int) -> int:
        return (
            bisect_right(self.epoch_ends, finished_steps) if self.epoch_ends else finished_steps // self.steps_per_epoch
        )

    def steps_in(self, epochs: int) -> int:
        return self.epoch_ends[epochs - 1] if 0 < epochs <= len(self.epoch_ends) else epochs * self.steps_per_epoch

    def last_epoch(self, finished_steps: int) -> int:
        """The 0-based epoch of the last finished step."""
        return self.epochs_done(max(finished_steps - 1, 0))

    def is_due(self, finished_steps: int, every_steps: int | None, every_epochs: int | None) -> bool:
        """A cadence in steps replaces the one in epochs."""
        if every_steps or not every_epochs:
            return bool(every_steps) and finished_steps % (every_steps or 1) == 0
        epochs = self.epochs_done(finished_steps)
        return epochs % every_epochs == 0 and finished_steps == self.steps_in(epochs)

    def checkpoint_name(self, finished_steps: int) -> str:
        return f"epoch_{self.last_epoch(finished_steps)}_step_{finished_steps}"
