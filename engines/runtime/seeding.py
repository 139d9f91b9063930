"""Randomness is derived, never saved: every seed is a hash of where it is used."""

import hashlib
import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")


def derive_seed(*parts: int | str) -> int:
    """64 bits. Hashing, unlike adding, keeps (seed 0, epoch 1) apart from (seed 1, epoch 0)."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def seed_host(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generators. Runs per sample, so not `torch.manual_seed` (200 µs)."""
    random.seed(seed)
    # NumPy and torch run the same algorithm on 32 bits of seed; different halves keep their draws independent.
    np.random.seed(seed >> 32)
    _seed_torch(seed)


def _seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)


class SampleSeeding:
    """Gives the samples that `seed_host` before each would, for less, while a dataset draws from torch alone.

    Seeding Python's and NumPy's generators takes longer than reading a small sample. If the first micro-batch leaves
    them alone they are only watched from then on, and a micro-batch that does draw from them is read again, seeded.
    """

    def __init__(self) -> None:
        self._only_torch: bool | None = None

    def read(self, read_with: Callable[[Callable[[int], None]], T], last_seed: int) -> T:
        """`read_with(seed)` calls `seed` before each sample, the last time with `last_seed`."""
        if self._only_torch:
            seed_host(last_seed)
            result = read_with(_seed_torch)
            self._only_torch = _only_torch_drew_since(last_seed)
            if self._only_torch:
                return result
        result = read_with(seed_host)
        if self._only_torch is None:
            self._only_torch = _only_torch_drew_since(last_seed)
        return result


def _only_torch_drew_since(seed: int) -> bool:
    following = random.random(), np.random.random()
    seed_host(seed)
    return following == (random.random(), np.random.random())


def seed_all(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def generator_states(device: torch.device) -> list[Any]:
    """Equal before and after a call only if it drew nothing from the global generators."""
    tensors = [torch.get_rng_state()]
    if device.type != "cpu":
        tensors.append(torch.get_device_module(device).get_rng_state(device))
    return [*host_generator_states(), *(state.numpy().tobytes() for state in tensors)]


def host_generator_states() -> list[Any]:
    """Python's and NumPy's."""
    _, numpy_key, *numpy_position = np.random.get_state()
    return [random.getstate(), bytes(numpy_key), numpy_position]  # type: ignore[arg-type]


@contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """A caller's own loop would otherwise draw the same numbers after each prediction, which seeds the generators."""
    python, numpy = random.getstate(), np.random.get_state()
    module = None if device.type == "cpu" else torch.get_device_module(device)
    on_host, on_device = torch.get_rng_state(), module and module.get_rng_state(device)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(on_host)
        if module:
            module.set_rng_state(on_device, device)


def use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
