import multiprocessing
import signal

import psutil
import torch
from threadpoolctl import threadpool_info, threadpool_limits
from torch.utils.data import DataLoader

from engines.main import main
from engines.runtime.loaders import Loader, loader_options
from tests.support import toy
from tests.support.processes import Job, is_alive, wait_until


def blas_threads(batch=None):
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_a_worker_multiplies_matrices_on_one_thread_and_leaves_its_parent_alone():
    with threadpool_limits(2, user_api="blas"):
        loader = Loader(DataLoader([0], collate_fn=blas_threads, **loader_options(torch.device("cpu"), 1, 1)))
        try:
            assert list(loader) == [{1}]
        finally:
            loader.close()
        assert blas_threads() == {2}


def train_under_a_fork_server(arguments):
    multiprocessing.set_start_method("forkserver", force=True)
    return main(arguments)


def test_a_killed_rank_takes_its_workers_along_under_a_fork_server(tmp_path):
    command = toy.train(tmp_path, "train.num_workers=1", "train.epochs=1000", "eval.every_epochs=null")
    job = Job(
        *command, program=train_under_a_fork_server, env={"TOY_SLEEP": "0.05", "TOY_READS": str(tmp_path / "reads")}
    )
    try:
        wait_until((tmp_path / "reads").exists)
        family = psutil.Process(job.processes[0].pid).children(recursive=True)
        job.processes[0].kill()
        assert family
        wait_until(lambda: not any(map(is_alive, family)), 60)
    finally:
        job.signal(signal.SIGKILL)
