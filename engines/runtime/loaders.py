"""Prepared DataLoaders over requests: a sampler lists them, Accelerate deals them out, and workers answer them."""

import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader, Dataset

from engines.errors import RunFailed
from engines.runtime.batches import Loaded
from engines.runtime.private_apis import end_workers, stop_watching_workers, workers_of
from engines.runtime.ranks import Ranks
from engines.runtime.signals import exit_with_parent, leave_signals_to_parent, signals_held_back, worker_start_method
from engines.task import Task

_MOST_WORKERS = 4  # by default: each stream and evaluation set has its own, and each of them its batches
_SHARED = Path("/dev/shm")  # where workers hand over their batches
_SHARED_BYTES_PER_WORKER = 2**28  # a container gets 64 MB in all, unless it asks for more


class WorkerDied(RunFailed):
    def __init__(self, exit_code: int) -> None:
        how = f"was killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exited with code {exit_code}"
        super().__init__(
            f"A loader worker {how}, most often for lack of memory or of space in /dev/shm. Lower num_workers or "
            "train.prefetch, and run the same command again."
        )


class _Answers(Dataset[Loaded]):
    def __init__(self, read: Callable[[Any], Loaded]) -> None:
        self.read = read

    def __getitem__(self, request: Any) -> Loaded:
        return self.read(request)


def _start_worker(then: Callable[[int], object] | None, worker_id: int) -> None:
    leave_signals_to_parent()
    exit_with_parent()
    # PyTorch limits only its own threads. NumPy's spin after each matrix product, on the cores that the model needs.
    threadpool_limits(1, user_api="blas")
    if then:
        then(worker_id)


def worker_count(task: Task) -> int:
    """Unless the config says, spare cores feed a GPU. Only where they fork: spawning asks that a dataset be pickled."""
    train = task.config.train
    if train.num_workers is not None:
        return train.num_workers
    if task.device.type == "cpu" or sys.platform != "linux" or worker_start_method() != "fork":
        return train.cpu_workers
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    room = shutil.disk_usage(_SHARED).total // _SHARED_BYTES_PER_WORKER if _SHARED.is_dir() else 0
    return max(train.cpu_workers, min(_MOST_WORKERS, len(os.sched_getaffinity(0)) // ranks - 1, room // ranks))


def loader_options(device: torch.device, num_workers: int, prefetch: int, start_worker: Any = None) -> dict[str, Any]:
    return {
        "num_workers": num_workers,
        "prefetch_factor": prefetch if num_workers else None,
        "persistent_workers": num_workers > 0,
        "pin_memory": device.type == "cuda",
        "worker_init_fn": partial(_start_worker, start_worker),
        "multiprocessing_context": worker_start_method() if num_workers else None,
        "generator": torch.Generator(),  # or starting the loader would draw from the global one
    }


def in_worker(func: Callable[[Any], Any], start_worker: Any = None) -> Any:
    """`func(None)`, in a loader worker of its own."""
    dataloader = DataLoader(
        _Answers(func),
        batch_sampler=[[None]],
        collate_fn=itemgetter(0),
        **loader_options(torch.device("cpu"), 1, 1, start_worker),
    )
    with closing(Loader(dataloader)) as loader:
        return next(iter(loader))


class Loader:
    """Yields `read(request)` for this rank's share of `requests`: one-item lists, a multiple of the rank count.

    Batches stay on the CPU, where item counts can be read without waiting for the device.
    """

    def __init__(self, dataloader: Any) -> None:
        self._dataloader = dataloader

    @classmethod
    def prepared(
        cls,
        ranks: Ranks,
        read: Callable[[Any], Loaded],
        requests: Iterable[list[Any]],
        num_workers: int,
        prefetch: int,
        start_worker: Any = None,
    ) -> "Loader":
        options = loader_options(ranks.device, num_workers, prefetch, start_worker)
        dataloader = DataLoader(_Answers(read), batch_sampler=requests, collate_fn=itemgetter(0), **options)
        return cls(ranks.prepare(dataloader, device_placement=[False]))

    def __iter__(self) -> Iterator[Loaded]:
        try:
            # The first request starts the workers.
            with signals_held_back() if self._base().num_workers else nullcontext():
                loaded = iter(self._dataloader)
                first = list(islice(loaded, 1))
            stop_watching_workers(self._base())
            yield from first
            yield from loaded
        except (RuntimeError, OSError, EOFError):
            for worker in workers_of(self._base()):
                worker.join(0.1)  # its pipes close a moment before it can be reaped
                if worker.exitcode:
                    raise WorkerDied(worker.exitcode) from None
            raise

    def close(self) -> None:
        """Workers ignore SIGTERM, so the interpreter's own clean-up would wait for them for ever."""
        end_workers(self._base())

    def _base(self) -> Any:
        return getattr(self._dataloader, "base_dataloader", self._dataloader)
