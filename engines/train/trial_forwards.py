"""Forwards before the first step: to give lazy modules their shapes, and to find the largest micro-batch that fits."""

import copy
import gc
import os
import sys
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from engines.errors import RunFailed, UserError, is_out_of_memory
from engines.feeding.feeds import Feeds
from engines.objective import Step
from engines.runtime.batches import Loaded, to_device
from engines.runtime.forward import Forward
from engines.runtime.ranks import Ranks
from engines.runtime.run_log import log
from engines.task import Task
from engines.train.module_state import read_switches, set_switches
from engines.train.objectives import micro_batches, streams_of, total_alone, unpaired_streams

if TYPE_CHECKING:
    from engines.train.prepared import Prepared

_COPIES_HELD_BACK = 3  # of the trained parameters: accumulated gradients, and Adam's two moments
_HOST_SHARE = 0.8  # of the free memory; the loader and a save's snapshot need some too
_DEVICE_MARGIN = 0.15  # of the free memory: for larger samples, fragmentation, NCCL and cuDNN's workspaces


def materialise(task: Task, model: nn.Module, feeds: Feeds) -> None:
    """Optimizers and DDP need every shape, which a lazy module learns from its first input."""
    if not _lazy_names(model):
        return
    with _leaving_no_trace(task, model), torch.no_grad():
        forward = Forward(model.to(task.device).eval(), task.config.precision, task.device)
        for _ in _losses(task, forward, feeds, feeds.first_micro_batches()):
            pass
        model.train()
    if names := _lazy_names(model):
        raise UserError(
            f"The first step does not use the lazy '{names[0]}', so its shape is unknown. Give that module its size, "
            "or call it once on an example in build_model."
        )


def largest_micro_batch(task: Task, prepared: "Prepared", feeds: Feeds, ranks: Ranks, limit: int) -> int:
    """Collective. Each rank tries the run's first samples, and the smallest answer holds."""
    if prepared.lockstep:
        raise UserError(
            "train.micro_batch_size=auto cannot search with train.sharded or train.sync_batch_norm, where a rank that "
            "ran out of memory would leave the others waiting. Set a number."
        )
    objectives = task.objectives()

    def pairs_up(size: int) -> bool:
        feeds.split_into(size)
        return not unpaired_streams(objectives, feeds)

    def search() -> int:
        sizes = [size for size in range(1, limit + 1) if pairs_up(size)] or [limit]
        fails = partial(_runs_out_of_memory, task, prepared, feeds)
        with _host_memory_capped(task.device):
            with _margin_held(task.device):
                fitting = bisect_left(sizes[:-1], True, key=fails) if fails(sizes[-1]) else len(sizes)
            fitting = fitting or int(not fails(sizes[0]))  # to go without a margin is better than not to start
        if not fitting:
            raise RunFailed(
                f"train.micro_batch_size=auto: even {sizes[0]} does not fit in memory. Try precision=bf16, "
                "train.activation_checkpointing, or smaller samples."
            )
        return sizes[fitting - 1]

    size = min(ranks.gather(ranks.everywhere(search)))
    log.info(f"train.micro_batch_size=auto chose {size}.")
    return size


def _runs_out_of_memory(task: Task, prepared: "Prepared", feeds: Feeds, size: int) -> bool:
    feeds.split_into(size)
    trained = [parameter for parameter in prepared.parameters.all if parameter.requires_grad]
    buffers = prepared.buffers
    clean_buffers = buffers.snapshot()

    def attempt() -> None:
        held_back = [torch.empty_like(parameter) for parameter in trained * _COPIES_HELD_BACK]
        for loss in _losses(task, prepared.forward, feeds, feeds.first_micro_batches()):
            if loss.requires_grad:  # not backward, which DDP would take for part of the first step
                torch.autograd.grad(loss, trained, allow_unused=True)
        held_back.clear()

    try:
        with _leaving_no_trace(task, prepared.model):
            attempt()
        return False
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return True
    finally:
        buffers.restore(clean_buffers)
        if task.device.type != "cpu":
            gc.collect()
            torch.get_device_module(task.device).empty_cache()


def _losses(task: Task, forward: Forward, feeds: Feeds, first: Mapping[str, Loaded]) -> Iterator[Any]:
    for item in first.values():
        if item.failure:
            raise UserError(item.failure) if item.is_data_at_fault else MemoryError(item.failure)
    step, loaded = Step(0, 0, feeds.timeline.total_steps, {}), {name: [item] for name, item in first.items()}
    for objective in task.objectives():
        (item,) = micro_batches(objective, streams_of(objective, list(first)), loaded)
        yield forward(partial(total_alone, objective, batch=to_device(item.batch, task.device), step=step))


def _lazy_names(model: nn.Module) -> list[str]:
    return [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if is_lazy(tensor)]


@contextmanager
def _leaving_no_trace(task: Task, model: nn.Module) -> Iterator[None]:
    state, switches = copy.deepcopy(task.state_dict()), read_switches(model)
    try:
        yield
    finally:
        task.load_state_dict(state)
        set_switches(model, switches)


@contextmanager
def _margin_held(device: torch.device) -> Iterator[None]:
    if device.type == "cpu":
        yield
        return
    module = torch.get_device_module(device)
    free = module.recommended_max_memory() if device.type == "mps" else module.mem_get_info(device)[0]
    held = [torch.empty(int(_DEVICE_MARGIN * free), dtype=torch.uint8, device=device)]
    try:
        yield
    finally:
        held.clear()
        module.empty_cache()


@contextmanager
def _host_memory_capped(device: torch.device) -> Iterator[None]:
    """Linux grants more memory than it has, and then kills the process. Under a cap, the allocation fails instead."""
    if device.type != "cpu" or sys.platform != "linux":
        yield
        return
    import resource

    free, used = psutil.virtual_memory().available, psutil.Process().memory_info()
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (allowed := container.read_text().strip()).isdigit():
        free = min(free, int(allowed) - used.rss)
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = used.data + int(_HOST_SHARE * free / int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    resource.setrlimit(resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
