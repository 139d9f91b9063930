"""A stable sort that is quick on a CPU too."""

import numpy as np
import torch
from torch import Tensor


def stable_order(keys: Tensor) -> Tensor:
    """`keys.argsort(stable=True)` along the last dimension, for integers that fit in 32 bits."""
    if keys.device.type != "cpu":
        return keys.argsort(stable=True)
    # NumPy's vectorised sort is several times faster than PyTorch's. The index in the low half makes it stable.
    packed = (keys.numpy().astype(np.int64) << 32) | np.arange(keys.shape[-1])
    packed.sort()
    return torch.from_numpy(packed & 0xFFFFFFFF)
