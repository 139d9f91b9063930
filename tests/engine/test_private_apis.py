"""Each private name that we lean on still does its job in the installed library."""

import multiprocessing

import pytest
import torch
from accelerate import Accelerator
from datasets import Dataset
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from engines.runtime import private_apis


def test_workers_are_found_left_unwatched_and_ended():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    before = set(multiprocessing.active_children())
    next(iter(loader))
    (worker,) = private_apis.workers_of(loader)
    assert {worker} == set(multiprocessing.active_children()) - before
    private_apis.stop_watching_workers(loader)
    with pytest.raises(ValueError, match="Cannot find worker information"):
        torch._C._remove_worker_pids(id(loader._iterator))
    private_apis.end_workers(loader)
    worker.join(10)
    assert not worker.is_alive()


def test_a_sequential_is_called_through_the_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda func: lambda inputs: func(inputs) + 1)
    private_apis.compile_torchs_own(model := nn.Sequential(nn.Identity()))
    assert model(torch.zeros(())) == 1


def test_ddp_leaves_out_a_hidden_parameter():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        private_apis.hide_from_ddp(model := nn.Linear(1, 1), ["bias"])
        assert nn.parallel.DistributedDataParallel(model).parameters_to_ignore == {"bias"}
    finally:
        torch.distributed.destroy_process_group()


def test_what_an_optimizer_can_do_and_has():
    plain, fused = (torch.optim.AdamW(nn.Linear(1, 1).parameters(), fused=choice) for choice in (False, True))
    assert private_apis.can_skip_on_device(fused) and not private_apis.can_skip_on_device(plain)
    torch.optim.lr_scheduler.StepLR(plain, 1)
    assert private_apis.has_scheduler(plain) and not private_apis.has_scheduler(fused)


def test_a_model_from_transformers_declares_its_blocks():
    from transformers import ViTConfig, ViTModel

    backbone = ViTModel(ViTConfig(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4))
    assert "ViTLayer" in private_apis.declared_blocks(nn.Sequential(backbone))
    assert not private_apis.declared_blocks(nn.Linear(1, 1))


def test_writes_are_counted():
    tensor = torch.zeros(1)
    before = private_apis.write_count(tensor)
    assert private_apis.write_count(tensor + 1) == before < private_apis.write_count(tensor.add_(1))


def test_a_shuffle_buffer_is_found_behind_a_map():
    rows = Dataset.from_dict({"x": [1, 2]}).to_iterable_dataset()
    assert private_apis.has_shuffle_buffer(rows.shuffle(seed=0).map(dict))
    assert not private_apis.has_shuffle_buffer(rows.map(dict))


def test_a_prepared_optimizer_searches_for_no_package_in_its_steps(monkeypatch):
    optimizer = Accelerator(cpu=True).prepare(torch.optim.SGD(nn.Linear(1, 1).parameters()))
    with private_apis.asking_once_for_lomo():
        optimizer.step()
        monkeypatch.setattr("importlib.util.find_spec", None)
        optimizer.step()


def test_a_metrics_state_can_be_read_and_set():
    (metric := SumMetric()).update(2)
    assert metric.compute() == 2
    updates, defaults, reductions = private_apis.metric_parts(metric)
    (name,) = defaults
    private_apis.set_metric_state(metric, 2 * updates, {name: reductions[name](torch.tensor([2.0, 3.0]))})
    assert (metric.update_count, metric.compute()) == (2, 5)
