"""Randomness is derived, never saved: every seed is a hash of where it is used."""

import hashlib
import os
import random

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    """64 bits. Hashing, unlike adding, keeps (seed 0, epoch 1) apart from (seed 1, epoch 0)."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def seed_host(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generators. Runs per sample, so not `torch.manual_seed` (200 µs)."""
    random.seed(seed)
    # NumPy and torch run the same algorithm on 32 bits of seed; different halves keep their draws independent.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)


def seed_all(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
