"""Which device to compute on, in which precision and with which kernels."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from engines.errors import warn

_CPU = torch.device("cpu")


def launcher_flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes")


def default_device(processes: int = 1) -> torch.device:
    """The machine's kind of accelerator, or the CPU if there is none, it is declined, or it cannot keep a promise."""
    if launcher_flag("ACCELERATE_USE_CPU"):
        return _CPU
    device = torch.accelerator.current_accelerator(check_available=True) or _CPU
    if device.type == "mps" and processes > 1:
        warn("Computing on the CPU: several processes cannot share work on Apple's GPU. Launch one to use it.")
        return _CPU
    if device.type == "mps" and torch.are_deterministic_algorithms_enabled():
        warn("Computing on the CPU: Apple's GPU has no deterministic mode. Set deterministic=false to use it.")
        return _CPU
    return device


def precision_on(device: torch.device, asked: str | None) -> str:
    """One of no, bf16 and fp16."""
    if asked == "auto":
        return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "no"
    return asked or "no"


@contextmanager
def fast_kernels(tf32: bool, autotune: bool) -> Iterator[None]:
    """For training steps alone. Elsewhere TF32's 10 bits would blur the coordinates in scores and predictions, and each
    new input size would be tuned for. What the program has switched on itself stays on."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # Reading `allow_tf32` raises once a program has used `fp32_precision`, but setting it keeps the two in step.
    tf32, was_tuning = tf32 and matmul.fp32_precision != "tf32", cudnn.benchmark
    if tf32:
        matmul.allow_tf32 = True
    cudnn.benchmark = (autotune or was_tuning) and not torch.are_deterministic_algorithms_enabled()
    try:
        yield
    finally:
        cudnn.benchmark = was_tuning
        if tf32:
            matmul.allow_tf32 = False
