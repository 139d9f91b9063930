"""Every use of a library's private names that has no public equal. `tests/engine/test_private_apis.py` holds each."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from unittest import mock

import accelerate
import torch
from torch import Tensor, nn


def workers_of(dataloader: Any) -> Sequence[Any]:
    """A DataLoader's persistent worker processes, once they have started."""
    return getattr(dataloader._iterator, "_workers", ())


def stop_watching_workers(dataloader: Any) -> None:
    """torch raises from a signal handler when a worker dies, which may be halfway through an update. Without that, the
    next request for a batch finds out."""
    if getattr(dataloader._iterator, "_worker_pids_set", False):
        torch._C._remove_worker_pids(id(dataloader._iterator))
        dataloader._iterator._worker_pids_set = False


def end_workers(dataloader: Any) -> None:
    if dataloader._iterator is not None:
        dataloader._iterator._shutdown_workers()
        for worker in workers_of(dataloader):  # one that is stuck in a read
            worker.kill()
        dataloader._iterator = None


def compile_torchs_own(module: nn.Module, **options: Any) -> None:
    """`Module.compile` leaves torch's own classes, such as Sequential, as they are, unless other code calls them."""
    module._compiled_call_impl = torch.compile(lambda *args, **kwargs: module._call_impl(*args, **kwargs), **options)


def hide_from_ddp(module: nn.Module, names: list[str]) -> None:
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)


def declared_blocks(model: nn.Module) -> set[str]:
    """The names of the classes that transformers' models say must stay whole on one device: their repeated blocks."""
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def can_skip_on_device(optimizer: Any) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def asking_once_for_lomo() -> AbstractContextManager[Any]:
    """A prepared optimizer searches the import path for that package twice a step, a fifth of a tiny model's time."""
    return mock.patch.object(accelerate.optimizer, "is_lomo_available", cache(accelerate.utils.is_lomo_available))


def has_scheduler(optimizer: Any) -> bool:
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def write_count(tensor: Tensor) -> int:
    """Grows with each change in place."""
    return tensor._version


def metric_parts(metric: Any) -> tuple[int, dict[str, Any], dict[str, Any]]:
    """A torchmetrics object's number of updates, and for each state its empty value and how ranks' are reduced."""
    return metric.update_count, metric._defaults, metric._reductions


def set_metric_state(metric: Any, updates: int, state: dict[str, Any]) -> None:
    for name, value in {"_update_count": updates, "_computed": None, **state}.items():
        setattr(metric, name, value)


def has_shuffle_buffer(source: Any) -> bool:
    """Whether any link of a `datasets` pipeline holds rows back."""
    if isinstance(source, list | tuple):
        return any(map(has_shuffle_buffer, source))
    links = [getattr(source, name, None) for name in ("_ex_iterable", "ex_iterable", "ex_iterables")]
    is_buffer = type(source).__name__ == "BufferShuffledExamplesIterable"
    return is_buffer or any(has_shuffle_buffer(link) for link in links if link is not None)
