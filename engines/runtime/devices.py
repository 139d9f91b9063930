"""Which device to compute on."""

import os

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
