"""The processes of a run: the Accelerator, and the few ways in which ranks agree."""

import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache, wraps
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs
from accelerate.utils import disable_fsdp_ram_efficient_loading, patch_environment

from engines.errors import RunFailed, UserError, describe, warn
from engines.runtime.devices import default_device, launcher_flag

T = TypeVar("T")

_UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "Tensor or context parallelism",
}
_BACK_END_ADVICE = "is not supported. Launch with plain data parallelism, or shard with train.sharded=true (FSDP2)."


@cache
def gloo_group(purpose: str) -> Any:
    """A group for host-side collectives, which never wait for a GPU. One per thread that needs it.

    A dead peer is noticed at once, by its closed socket, so the timeout only has to outlast honest waiting.
    """
    return dist.new_group(backend="gloo", timeout=timedelta(days=7))


def leave_process_group() -> None:
    """Collective. A group left to the interpreter's exit can abort a process that has succeeded."""
    if dist.is_initialized():
        dist.barrier(gloo_group("agreement"))
        gloo_group.cache_clear()
        dist.destroy_process_group()


def _point_out_lone_process() -> None:
    """`accelerate launch` names a meeting place whenever several processes were asked for, even if it starts one."""
    if "ACCELERATE_DYNAMO_BACKEND" in os.environ and "MASTER_PORT" in os.environ and "WORLD_SIZE" not in os.environ:
        warn(
            "Only one process is running: without --multi_gpu, accelerate launch ignores --num_processes. For several "
            "on CPUs, run: ACCELERATE_USE_CPU=true accelerate launch --multi_gpu --num_processes N ..."
        )


def _start_accelerator(launched: int, on_cpu: bool, **options: Any) -> Accelerator:
    for variable, back_end in _UNSUPPORTED.items():
        if launcher_flag(variable):
            raise UserError(f"{back_end} {_BACK_END_ADVICE}")
    if launcher_flag("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION", "1") != "2":
        raise UserError(f"FSDP1 {_BACK_END_ADVICE}")
    if launcher_flag("ACCELERATE_USE_FSDP"):
        disable_fsdp_ram_efficient_loading()  # under which transformers gives weights to a machine's first rank alone
    with patch_environment(ACCELERATE_USE_FSDP=False):  # the engine shards by itself
        accelerator = Accelerator(
            cpu=on_cpu,  # without this, several processes on a machine with no GPU would each be rank 0 of 1
            mixed_precision="no",  # the engine autocasts by itself, alike on every device and in every mode
            gradient_accumulation_steps=1,
            dynamo_backend="no",  # it would compile our seeding too; the launcher's becomes train.compile
            dataloader_config=DataLoaderConfiguration(even_batches=False),
            # find_unused_parameters also stops DDP from rebuilding its buckets after the first step, which would change
            # the order of its sums, and so the bits, after each resume.
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)],
            **options,
        )
    accelerator.rng_types = []  # seeds are derived, so starting a loader need not be a collective
    if accelerator.distributed_type.value == "XLA":
        raise UserError(f"XLA {_BACK_END_ADVICE}")
    if accelerator.num_processes != launched and not dist.is_initialized():
        raise UserError(
            f"{launched} processes were launched, but each would run alone as rank 0. "
            "Set ACCELERATE_USE_CPU=true to train on CPUs, or launch one process."
        )
    if accelerator.num_processes == 1:
        _point_out_lone_process()
    return accelerator


class Ranks:
    """Every method is collective: all ranks call it, in the same order."""

    def __init__(self, single_process: bool = False, **accelerator_options: Any) -> None:
        launched = int(os.environ.get("WORLD_SIZE", "1"))
        on_cpu = default_device(launched).type == "cpu"
        # Accelerate's device is fixed for the life of the process, while on a Mac each run chooses its own.
        may_change = launched == 1 and torch.backends.mps.is_available() and not launcher_flag("ACCELERATE_USE_CPU")
        self.accelerator = _start_accelerator(launched, on_cpu and not may_change, **accelerator_options)
        self.index: int = 0 if single_process else self.accelerator.process_index
        self.count: int = 1 if single_process else self.accelerator.num_processes
        self.is_main = self.index == 0
        self.device: torch.device = torch.device("cpu") if on_cpu else self.accelerator.device  # never "cpu:0"
        self._group = gloo_group("agreement") if self.count > 1 else None

    def prepare(self, *objects: Any, **options: Any) -> Any:
        is_alone_in_launch = self.count != self.accelerator.num_processes
        if is_alone_in_launch or self.device.type != self.accelerator.device.type:
            return objects if len(objects) > 1 else objects[0]
        with warnings.catch_warnings():  # its replacement is newer than the oldest torch that we admit
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            return self.accelerator.prepare(*objects, **options)

    def prepare_optimizer(self, optimizer: Any) -> Any:
        """What to step. Its state is made beside its parameters, so there is none to place."""
        if not inspect.signature(step := optimizer.step).parameters:  # Accelerate always passes a closure
            optimizer.step = wraps(step)(lambda closure=None: step())
        return self.accelerator.prepare(optimizer, device_placement=[False])

    def thread_advice(self) -> str | None:
        """`accelerate launch` gives a process one thread, which suits a GPU. Not collective."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        is_alone_on_cpu = self.device.type == "cpu" and self.accelerator.num_processes == 1
        if is_alone_on_cpu and torch.get_num_threads() == 1 and cores > 1:
            return f"Computing on 1 of {cores} cores. To use more, set OMP_NUM_THREADS before launching."
        return None

    def sum(self, values: Sequence[float]) -> Sequence[float]:
        if self.count == 1:
            return values
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self._group)
        return total.tolist()

    def sum_sparse(self, tensor: torch.Tensor) -> torch.Tensor:
        """By way of the host, since NCCL cannot add sparse tensors."""
        total = tensor.to("cpu", copy=True)
        dist.all_reduce(total, group=self._group)
        return total.to(tensor.device)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def everywhere(self, func: Callable[[], T]) -> T:
        """Run `func` on every rank. If it fails on any, raise on all."""
        try:
            result = func()
        except Exception as error:
            self._raise_together(error)
        if self.sum([0])[0]:
            self._raise_first(None)
        return result

    def on_main(self, func: Callable[[], T]) -> T:
        """Run `func` on the main rank. Every rank gets its result, or its failure."""
        result: Any = self.everywhere(func if self.is_main else lambda: None)
        box = [result]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def main_first(self, func: Callable[[], T]) -> T:
        """Run `func` on the main rank, which may fill a cache, and then on the others."""
        result: Any = self.everywhere(func if self.is_main else lambda: None)
        return self.everywhere((lambda: result) if self.is_main else func)

    def _raise_together(self, error: Exception) -> NoReturn:
        self.sum([1])
        self._raise_first(error)

    def _raise_first(self, own: Exception | None) -> NoReturn:
        reports = self.gather((describe(own), getattr(own, "exit_code", 1)) if own else None)
        rank, (message, exit_code) = next((rank, report) for rank, report in enumerate(reports) if report)
        error = own or (UserError if exit_code == UserError.exit_code else RunFailed)(f"{message} (on rank {rank})")
        raise shared(error)


def shared(error: Exception) -> Exception:
    """Mark an error that every rank raises, so that only the main one prints it."""
    error.on_every_rank = True  # type: ignore[attr-defined]
    return error
