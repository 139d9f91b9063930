"""Weights that training leaves alone, written once for a run's checkpoints to share (`checkpoint.share_frozen`)."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from engines.files import file_digest
from engines.runtime.storage import sync
from engines.saving.weights import write_tensors


class FrozenWeights:
    """A checkpoint leaves out each tensor that equals the shared one, bit for bit.

    So a tensor that changes after all, by thawing or in a hook, simply appears in the checkpoints again.
    """

    def __init__(self, parent: Path, entry: Mapping[str, Any] | None) -> None:
        """`entry` is the manifest's record of the shared file, if the run has written one."""
        self._parent, self.entry = parent, entry

    def write_once(self, weights: Mapping[str, Tensor], frozen: Collection[str], staging: Path) -> None:
        if self.entry or not frozen:
            return
        path = staging / "frozen.safetensors"
        write_tensors({name: weights[name] for name in frozen}, path)
        sync(path)
        digest = file_digest(path)
        self.entry = {"file": f"frozen_{digest[:16]}.safetensors", "bytes": path.stat().st_size, "sha256": digest}
        path.replace(self._parent / self.entry["file"])
        sync(self._parent)

    def without_shared(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        shared = load_file(self._parent / self.entry["file"]) if self.entry else {}
        return {name: value for name, value in weights.items() if not (name in shared and _same(value, shared[name]))}


def _same(one: Tensor, other: Tensor) -> bool:
    same_kind = (one.dtype, one.shape) == (other.dtype, other.shape)
    return same_kind and torch.equal(one.reshape(-1).view(torch.uint8), other.reshape(-1).view(torch.uint8))
