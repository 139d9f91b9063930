"""How a Task describes its training data.

A dataset is anything with `__len__` and `__getitem__`, or an `IterableDataset`. Before each sample is read,
the global Python, NumPy and torch generators are seeded from (seed, stream, position): draw augmentation from those
(`np.random.default_rng(np.random.randint(2**31))` gives a modern generator), and keep no state between samples.

Optional methods improve a dataset's safety and messages:
    fingerprint() -> str        changes when the data does, but not when its folder moves
    files() -> Iterable[Path]   what its samples read; the engine digests their content
    set_epoch(epoch)            is called wherever samples are read, before that epoch's first
    sample_name(index) -> str   names a sample in errors and logs
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Mix:
    """Datasets drawn in proportion to their weights (to 1 part in 4096), each cycling through its own shuffles.

    `sources` maps a name to (dataset, weight). An epoch has as many samples as the sources together.
    """

    sources: Mapping[str, tuple[Any, float]]


@dataclass(frozen=True)
class Stream:
    """A source of batches. The first stream defines the epoch; the others cycle.

    A batch is whatever `collate` returns. Tensors inside dicts, lists, tuples and dataclasses go to the device, and so
    does any other object with a `to(device)` method.
    """

    dataset: Any  # a dataset or a Mix
    collate: Collate = default_collate
    batch_share: float = 1.0  # the stream's batch is max(1, floor(batch_share * train.batch_size))
    epoch_size: int | None = None  # draw only this many samples per epoch, a fresh subset each time
    transform: Callable[[Any], Any] | None = None  # applied to each sample, under the sample's seed
    drop_last: bool = False  # leave out the samples that do not fill a pass's last batch; other ones each time
    # Read each micro-batch with one seeded call of the dataset's `__getitems__`. Its random draws then depend on
    # train.micro_batch_size. Tensors and plain tables draw nothing, and are read in one call without being asked.
    batched: bool = False


def datasets_in(dataset: Any) -> Iterator[Any]:
    """It, and those that it wraps, as a Subset or a ConcatDataset does. Outer ones come first."""
    yield dataset
    held = getattr(dataset, "__dict__", {})
    for inner in held["datasets"] if isinstance(held.get("datasets"), list | tuple) else [held.get("dataset")]:
        if hasattr(inner, "__getitem__") and not isinstance(inner, str):
            yield from datasets_in(inner)


def epoch_setters(*owners: Any) -> list[Callable[[int], object]]:
    """The outermost `set_epoch` of each dataset, transform or collate function, through wrappers that have none."""
    found, passed_on = {}, set[int]()
    for dataset in (inner for owner in owners for inner in datasets_in(owner)):
        if id(dataset) not in passed_on and callable(getattr(dataset, "set_epoch", None)):
            found[id(dataset)] = dataset.set_epoch
            passed_on.update(map(id, datasets_in(dataset)))
    return list(found.values())


def sample_name(dataset: Any, index: int) -> str:
    return str(dataset.sample_name(index)) if hasattr(dataset, "sample_name") else f"sample {index}"
