import torch
from threadpoolctl import threadpool_info, threadpool_limits
from torch.utils.data import DataLoader

from engines.runtime.loaders import Loader, loader_options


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
