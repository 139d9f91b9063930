"""Saving checkpoints in the background, from a snapshot, one at a time."""

import shutil
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engines.files import staging_path
from engines.runtime.ranks import Ranks, gloo_group
from engines.runtime.sharding import whole, write_shards
from engines.runtime.storage import writing
from engines.saving import checkpoints
from engines.saving.frozen_weights import FrozenWeights
from engines.saving.weights import write_tensors

SHARDS = "optimizer_shards"


@dataclass
class Contents:
    tensor_files: dict[str, Mapping[str, Tensor]]  # file name -> tensors, which are gathered if sharded
    shards: Mapping[str, Tensor]  # stay sharded: each rank writes its own part
    text_files: dict[str, str]
    manifest: dict[str, Any]
    frozen: Collection[str] = ()  # the names of the weights that are not being trained
    at_rest: Collection[str] = ()  # files whose tensors will not change before `Saver.wait_for_snapshot` returns


class Saver:
    """`save` and `wait` are collective. `failure` is this rank's, for the loop to bring to the others' notice."""

    def __init__(self, parent: Path, keep: int, ranks: Ranks, frozen: FrozenWeights | None = None) -> None:
        self._parent, self._keep, self._ranks, self._frozen = parent, keep, ranks, frozen
        # Kept between saves: filling fresh memory takes several times longer than copying into used memory.
        self._copies: dict[str, dict[str, Tensor]] = {}
        self._thread: threading.Thread | None = None
        self._copying = False
        self._copied = threading.Event()
        self.failure: Exception | None = None
        self.published: Path | None = None  # the newest folder, until the loop has taken note of it

    def save(self, name: str, contents: Contents, protected_step: int | None) -> None:
        """Returns once the contents are copied, but for those at rest, which are copied beside the next forward.

        Older checkpoints are pruned after this one is published.
        """
        self.wait()
        later = contents.at_rest if self._ranks.device.type == "cpu" else ()  # a GPU's copies queue with its work
        files = {
            file: tensors if file in later else self._snapshot(file, tensors)
            for file, tensors in contents.tensor_files.items()
        }
        shards = {key: tensor.detach().to("cpu", copy=True) for key, tensor in contents.shards.items()}
        if self._ranks.device.type != "cpu":
            torch.accelerator.synchronize()
        if self._ranks.is_main or shards:
            snapshot = replace(contents, tensor_files=files, shards=shards, at_rest=later)
            arguments = (self._parent / name, snapshot, protected_step, gloo_group("saving") if shards else None)
            self._copying = bool(later)
            self._copied.clear()
            self._thread = threading.Thread(target=self._write, args=arguments, name="checkpoint-writer")
            self._thread.start()

    def wait_for_snapshot(self) -> None:
        """Not collective."""
        if self._copying:
            self._copied.wait()

    def wait(self) -> None:
        self._ranks.everywhere(self._finish)

    def join(self) -> None:
        """Let a save in flight finish. Not collective, so it is safe while an error unwinds."""
        if self._thread:
            self._thread.join()

    def _finish(self) -> None:
        self.join()
        if self.failure:
            raise self.failure

    @torch.no_grad()
    def _snapshot(self, file: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        kept, copies = self._copies.get(file, {}), {}
        for key, tensor in tensors.items():
            source = whole(tensor)
            if self._ranks.is_main:
                copy = kept.get(key)
                if copy is None or (copy.shape, copy.dtype) != (source.shape, source.dtype):
                    copy = torch.empty(source.shape, dtype=source.dtype, pin_memory=source.is_cuda)
                copies[key] = copy.copy_(source, non_blocking=source.is_cuda)
        self._copies[file] = copies
        return copies

    def _write(self, folder: Path, contents: Contents, protected_step: int | None, group: Any) -> None:
        staging = staging_path(folder)
        try:
            try:
                contents.tensor_files |= {
                    file: self._snapshot(file, contents.tensor_files[file]) for file in contents.at_rest
                }
            finally:
                self._copying = False
                self._copied.set()
            with writing(folder):
                if contents.shards:
                    write_shards(contents.shards, staging / SHARDS, group)
                if self._ranks.is_main:
                    staging.mkdir(parents=True, exist_ok=True)
                    checkpoints.publish(staging, folder, self._write_files(contents, staging))
                    checkpoints.prune(self._parent, self._keep, protected_step)
                    self.published = folder
        except Exception as error:
            self.failure = error
            if self._ranks.is_main:
                shutil.rmtree(staging, ignore_errors=True)

    def _write_files(self, contents: Contents, staging: Path) -> dict[str, Any]:
        """Returns the manifest's fields."""
        frozen = self._frozen
        if frozen:
            frozen.write_once(contents.tensor_files[checkpoints.WEIGHTS], contents.frozen, staging)
        for name, tensors in contents.tensor_files.items():
            is_weights = name in (checkpoints.WEIGHTS, checkpoints.AVERAGED_WEIGHTS)
            write_tensors(frozen.without_shared(tensors) if frozen and is_weights else tensors, staging / name)
        for name, text in contents.text_files.items():
            (staging / name).write_text(text, encoding="utf-8")
        return contents.manifest | ({"frozen": frozen.entry} if frozen and frozen.entry else {})
