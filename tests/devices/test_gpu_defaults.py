"""What a GPU gets without being asked, and what it is spared."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from weakref import WeakValueDictionary

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import engines
from engines.configuration.launch import Launch
from engines.errors import is_out_of_memory
from engines.infer.predictor import bind_task
from engines.runtime import loaders
from engines.saving.changes import stored_config
from engines.saving.checkpoints import verify
from engines.train import trial_forwards
from engines.train.module_state import Buffers
from tests.devices.pretend import IS_AVAILABLE, REQUIREMENT, pretending
from tests.support import habits, toy
from tests.support.processes import called_apart

FORMAT_1 = Path(__file__).parents[1] / "engine/stored/format_1"
LARGE = ["volume/decathlon_gpu", "volume/template_gpu", "deform/full", "mesh/paper", "lidar/semantickitti_minkunet34"]
on_pretend_gpu = pytest.mark.skipif(not IS_AVAILABLE, reason=REQUIREMENT)


class Noting(habits.Habit):
    """Keeps the precision and the kernels that each mode's forwards meet."""

    def network(self):
        self.seen, model = {}, nn.Linear(4, 3)
        model.register_forward_hook(self.note)
        return model

    def note(self, model, inputs, output):
        flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark
        self.seen["train" if model.training else "eval"] = (output.dtype, *flags)

    def loss(self, model, batch, step):
        return model(batch[0]).float().square().mean()

    def eval_sets(self):
        return {"val": engines.EvalSet(habits.table(4, seed=1))}

    eval_func_maps = {"val": lambda model, batch: {"sum": model(batch[0]).float().sum()}}


def seen_in(run_dir, *overrides, mode="train"):
    task, config = Noting(), {"train": {"batch_size": 4, "max_steps": 1}, "log": {"trackers": []}}
    engine = engines.Engine(config if mode == "train" else None, mode, task=task, overrides=overrides, run_dir=run_dir)
    getattr(engine, mode)()
    return task.seen


def runs_on_cuda(folder):
    cases = {
        "default": [],
        "off": ["train.tf32=false", "train.cudnn_benchmark=false"],
        "auto": ["precision=auto"],
        "deterministic": ["deterministic=true"],
    }
    with pretending("cuda"):
        with mock.patch("torch.cuda.is_bf16_supported", return_value=False):
            found = {"old gpu": seen_in(folder / "old", "precision=auto")}
        found["moved to a new gpu"] = seen_in(folder / "old", "train.max_steps=2")
        found |= {name: seen_in(folder / name, *overrides) for name, overrides in cases.items()}
    return found, torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark


@on_pretend_gpu
def test_training_on_cuda_is_fast_and_scoring_is_precise(tmp_path):
    found, *left_on = called_apart(runs_on_cuda, tmp_path)
    full, half = torch.float32, torch.bfloat16
    assert {name: seen["train"] for name, seen in found.items()} == {
        "default": (full, True, True),
        "off": (full, False, False),
        "auto": (half, True, True),
        "deterministic": (full, True, False),
        "old gpu": (full, True, True),
        "moved to a new gpu": (full, True, True),
    }
    assert {seen["eval"][1:] for seen in found.values()} == {(False, False)} and left_on == [False, False]
    # On a CPU, the run goes on as it began, but is scored in what suits the CPU.
    assert called_apart(seen_in, tmp_path / "auto", mode="eval")["eval"] == (full, False, False)
    assert called_apart(seen_in, tmp_path / "auto", "train.max_steps=2")["train"] == (half, False, False)


def test_a_cpu_computes_as_it_always_did(tmp_path):
    assert set(called_apart(seen_in, tmp_path, "precision=auto").values()) == {(torch.float32, False, False)}


@pytest.mark.parametrize("preset", LARGE)
def test_a_large_preset_is_fast_but_leaves_a_run_its_precision(preset):
    assert Launch(preset).config().precision == "auto"
    for precision in (None, "no", "fp16"):
        stored = {"precision": precision, "train": {"tf32": False}}
        for source in (preset, engines.load_config(preset)):
            resumed = Launch(source).config(stored)
            assert (resumed.precision, resumed.train.tf32) == (precision, False)
        assert Launch(preset, ["precision=auto"]).config(stored).precision == "auto"


def test_a_run_of_format_1_stays_in_full_precision():
    config = Launch(None).config(stored_config(FORMAT_1))
    assert config.precision in (None, "no") and not config.train.tf32


def workers(device, *overrides, cores=16, ranks=1, shared=2**34, start="fork"):
    with (
        mock.patch("os.sched_getaffinity", return_value=range(cores)),
        mock.patch.object(shutil, "disk_usage", return_value=SimpleNamespace(total=shared)),
        mock.patch.object(loaders, "worker_start_method", return_value=start),
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(ranks)),
    ):
        return bind_task(
            engines.load_config(toy.CONFIG, overrides), toy.ToyTask(), Path(), torch.device(device)
        ).num_workers


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="workers are a default on Linux alone")
def test_spare_cores_feed_a_gpu_where_that_is_safe():
    assert [workers("cuda"), workers("cuda", ranks=4), workers("cuda", cores=2), workers("cuda", cores=1)] == [
        4,
        3,
        1,
        0,
    ]
    assert [workers("cpu"), workers("cpu", "train.cpu_workers=1"), workers("cuda", "train.cpu_workers=1")] == [0, 1, 4]
    assert [workers("cuda", "train.num_workers=0"), workers("cuda", "train.num_workers=9")] == [0, 9]
    assert workers("cuda", shared=2**26) == workers("cuda", start="spawn") == 0


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("cuFFT error: CUFFT_ALLOC_FAILED", True),
        ("miopenStatusAllocFailed", True),
        ("CUDA error: out of memory", True),
        ("CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY", True),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm(...)`", False),
        ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED", False),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_a_library_that_cannot_allocate_is_out_of_memory(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


class Roomy(habits.Habit):
    """A pretend device of `memory` bytes, of which a sample takes 100."""

    memory, held = 0, WeakValueDictionary()

    def loss(self, model, batch, step):
        if 100 * len(batch[0]) + sum(map(len, self.held.values())) > self.memory:
            raise RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED")
        return super().loss(model, batch, step)


def chosen_micro_batches(folder, memories):
    def empty(*args, **kwargs):
        Roomy.held["margin"] = tensor = torch.empty(*args, **kwargs)
        return tensor

    chosen = []
    config = {"train": {"batch_size": 20, "micro_batch_size": "auto", "max_steps": 1}, "log": {"trackers": []}}
    noting = mock.Mock(wraps=torch, empty=empty, get_device_module=torch.get_device_module, uint8=torch.uint8)
    with pretending("cuda"), mock.patch.object(trial_forwards, "torch", noting):
        for Roomy.memory in memories:
            with mock.patch("torch.cuda.mem_get_info", return_value=(Roomy.memory, Roomy.memory)):
                result = engines.Engine(config, task=Roomy(), run_dir=folder / str(Roomy.memory)).train()
            chosen.append(verify(result.checkpoint).manifest["micro_batch_size"])
    return chosen


@on_pretend_gpu
def test_auto_leaves_a_margin_unless_nothing_would_fit(tmp_path):
    assert called_apart(chosen_micro_batches, tmp_path, [1000, 2000, 4000, 105]) == [8, 17, 20, 1]


class Kernels(TorchDispatchMode):
    """Counts launches as CUDA makes them: views are free, and a list of mixed types is copied member by member."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        is_mixed = "_foreach" in operation.__name__ and len({tensor.dtype for tensor in args[0]}) > 1
        self.count += len(args[0]) if is_mixed else not operation.is_view
        return operation(*args, **(kwargs or {}))


def test_the_buffers_of_a_deep_network_cost_a_few_kernels():
    buffers, skipped = Buffers(nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(50)))), torch.tensor(True)
    with Kernels() as kernels:
        buffers.restore(buffers.snapshot(), where=skipped)
    assert 0 < kernels.count <= 8


@given(
    st.lists(
        st.tuples(st.sampled_from([torch.float32, torch.int64, torch.bool]), st.lists(st.integers(0, 3), max_size=3)),
        max_size=5,
    ),
    st.sampled_from([True, False, torch.tensor(True), torch.tensor(False)]),
)
def test_any_buffers_come_back_if_and_only_if_asked(forms, where):
    module, generator = nn.Module(), torch.Generator().manual_seed(0)
    for number, (dtype, shape) in enumerate(forms):
        values = torch.randint(2, shape, generator=generator).to(dtype)
        module.register_buffer(f"b{number}", values.permute(list(reversed(range(len(shape))))))
    buffers, before = Buffers(module), [buffer.clone() for buffer in module.buffers()]
    snapshot, after = buffers.snapshot(), [buffer.copy_(buffer == 0).clone() for buffer in module.buffers()]
    buffers.restore(snapshot, where)
    torch.testing.assert_close(list(module.buffers()), before if where else after, rtol=0, atol=0)
