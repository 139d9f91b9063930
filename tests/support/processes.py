"""Real processes for tests and benchmarks, forked from a server that has already imported torch.

A fresh interpreter takes six seconds to get there. These start in a few milliseconds, and are just as real to kill.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from engines.main import main
from engines.saving.checkpoints import by_step

_CONTEXT = multiprocessing.get_context("forkserver")


def preload(*more_modules):
    """Takes effect until the first job starts."""
    ours = ["engines.engine", "datasets", "transformers.optimization"]
    torchs = ["_dynamo", "distributed.checkpoint", "distributed.fsdp", "utils.tensorboard"]
    _CONTEXT.set_forkserver_preload([*ours, *(f"torch.{name}" for name in torchs), *more_modules])


preload()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(arguments, environment, log_path, before, program):
    os.setpgid(0, 0)  # so that a signal can reach the rank and its workers, as a terminal's or a scheduler's does
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    if before:
        before()
    sys.exit(program(arguments))


class Job:
    """`stepkeel ARGUMENTS` on some ranks. `before` is a picklable callable that each runs first."""

    def __init__(self, *arguments, ranks=1, env=None, before=None, on_gpu=False, program=main):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115  (lives as long as the job)
        shared = {"ACCELERATE_USE_CPU": str(not on_gpu), "OMP_NUM_THREADS": "1", **(env or {})}
        if ranks > 1:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
            shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        # Importing torch's compiler can start CUDA, which does not survive a fork.
        context = multiprocessing.get_context("spawn") if on_gpu else _CONTEXT
        self.processes = []
        for rank in range(ranks):
            environment = shared | ({"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {})
            job = ([str(word) for word in arguments], environment, self._log.name, before, program)
            self.processes.append(context.Process(target=_rank_main, args=job))
            self.processes[-1].start()

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def codes(self):
        return [process.exitcode for process in self.processes]

    def signal(self, number, rank=None):
        for process in self.processes if rank is None else [self.processes[rank]]:
            try:
                os.killpg(process.pid, number)
            except ProcessLookupError:  # it has ended, or is too young to have its own group
                with contextlib.suppress(ProcessLookupError):
                    if process.is_alive():
                        os.kill(process.pid, number)

    def wait(self, timeout=240):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
        if None in self.codes:
            self.signal(signal.SIGKILL)
            raise AssertionError(f"The job hung:\n{self.output}")
        return self

    def expect(self, code=0):
        assert self.wait().codes == [code] * len(self.processes), f"{self.codes}\n{self.output}"
        return self


def run(*arguments, code=0, **options):
    return Job(*arguments, **options).expect(code)


def _call_and_store(func, path, arguments):
    Path(path).write_bytes(pickle.dumps(func()))


def called_apart(func, *args, env=None, **kwargs):
    """`func(*args, **kwargs)`, in a process of its own."""
    with tempfile.NamedTemporaryFile() as result:
        run(program=partial(_call_and_store, partial(func, *args, **kwargs), result.name), env=env)
        return pickle.loads(result.read())


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def die_in_step(number):
    """For `before`: SIGKILL the rank and its workers in step `number` (from 1), once earlier saves are on disk."""
    from engines.train.step import Updater

    take_step = Updater.step

    def step(self, finished, loaded):
        if finished + 1 < number:
            return take_step(self, finished, loaded)
        for thread in threading.enumerate():
            if thread.name == "checkpoint-writer":
                thread.join()
            elif thread.name.startswith("tracker "):
                thread.queue.join()
        take_step(self, finished, loaded)
        return os.killpg(0, signal.SIGKILL)

    Updater.step = step


def saved_steps(run_dir):
    return list(by_step(Path(run_dir) / "ckpts"))


def last_checkpoint(run_dir):
    return list(by_step(Path(run_dir) / "ckpts").values())[-1]


def last_weights(run_dir, file="model.safetensors"):
    return load_file(last_checkpoint(run_dir) / file)


def assert_same_weights(run_dir, other_dir, atol=0.0, file="model.safetensors"):
    assert saved_steps(run_dir)[-1] == saved_steps(other_dir)[-1]
    torch.testing.assert_close(last_weights(run_dir, file), last_weights(other_dir, file), rtol=0, atol=atol)
