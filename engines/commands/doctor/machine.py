"""What a bug report needs to know about a machine. Nothing here names its owner or its network."""

import os
import platform
import shutil
from contextlib import suppress
from importlib import metadata
from typing import Any

import psutil

_PACKAGES = ("stepkeel", "torch", "accelerate", "transformers", "datasets", "safetensors", "numpy")
_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU", "OMP_NUM_THREADS", "CUBLAS_WORKSPACE_CONFIG"),
    *("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "PYTORCH_ALLOC_CONF", "PYTORCH_ENABLE_MPS_FALLBACK"),
)
_GIB = 2**30


def software() -> dict[str, str]:
    memory = f"{psutil.virtual_memory().total / _GIB:.1f} GiB"
    with suppress(OSError):  # loader workers hand over their batches there, and containers get little
        memory += f", {shutil.disk_usage('/dev/shm').free / _GIB:.2f} GiB free in /dev/shm"
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": ", ".join(f"{name} {_version(name)}" for name in _PACKAGES),
        "environment": " ".join(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ) or "-",
        "memory": memory,
    }


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def hardware() -> dict[str, Any]:
    """`lines` to print, and how many devices are `peers` that can share a run. Starts the drivers."""
    import torch

    from engines.runtime.devices import default_device

    kind = default_device().type
    capability = torch.backends.cpu.get_cpu_capability()
    lines = {"cpu": f"{os.cpu_count()} cores, {capability}, {torch.get_num_threads()} thread(s) in use"}
    if torch.cuda.is_available():
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        lines["gpu libraries"] = f"{toolkit}, cuDNN {torch.backends.cudnn.version()}"
        if torch.distributed.is_available() and torch.distributed.is_nccl_available():
            lines["gpu libraries"] += f", NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            lines[f"cuda:{index}"] = (
                f"{gpu.name}, {gpu.total_memory / _GIB:.1f} GiB, capability {gpu.major}.{gpu.minor}"
            )
    elif shutil.which("nvidia-smi"):
        cause = "check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "it is a build without CUDA"
        lines["gpu"] = f"NVIDIA's tools are installed, but PyTorch sees no GPU: {cause}"
    lines["computes on"] = kind
    return {"lines": lines, "peers": 0 if kind in ("cpu", "mps") else torch.accelerator.device_count()}
