"""Saving checkpoints in the background, from a snapshot, one at a time."""

import shutil
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engines.runtime.ranks import Ranks, gloo_group
from engines.runtime.sharding import whole, write_shards
from engines.runtime.storage import staging_for, writing
from engines.saving import checkpoints
from engines.saving.weights import write_tensors

SHARDS = "optimizer_shards"


@dataclass
class Contents:
    tensor_files: dict[str, Mapping[str, Tensor]]  # file name -> tensors, which are gathered if sharded
    shards: Mapping[str, Tensor]  # stay sharded: each rank writes its own part
    text_files: dict[str, str]
    manifest: dict[str, Any]


class Saver:
    """`save` and `wait` are collective. `failure` is this rank's, for the loop to bring to the others' notice."""

    def __init__(self, parent: Path, keep: int, ranks: Ranks) -> None:
        self._parent, self._keep, self._ranks = parent, keep, ranks
        # Kept between saves: filling fresh memory takes several times longer than copying into used memory.
        self._copies: dict[tuple[str, str], Tensor] = {}
        self._thread: threading.Thread | None = None
        self.failure: Exception | None = None

    def save(self, name: str, contents: Contents, protected_step: int | None) -> None:
        """Returns once the contents are copied. Older checkpoints are pruned after this one is published."""
        self.wait()
        files = {file: self._snapshot(file, tensors) for file, tensors in contents.tensor_files.items()}
        shards = {key: tensor.detach().to("cpu", copy=True) for key, tensor in contents.shards.items()}
        if self._ranks.device.type != "cpu":
            torch.accelerator.synchronize()
        if self._ranks.is_main or shards:
            snapshot = Contents(dict(files), shards, contents.text_files, contents.manifest)
            arguments = (self._parent / name, snapshot, protected_step, gloo_group("saving") if shards else None)
            self._thread = threading.Thread(target=self._write, args=arguments, name="checkpoint-writer")
            self._thread.start()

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
        copies = {}
        for key, tensor in tensors.items():
            source = whole(tensor)
            if self._ranks.is_main:
                copy = self._copies.get((file, key))
                if copy is None or (copy.shape, copy.dtype) != (source.shape, source.dtype):
                    copy = torch.empty(source.shape, dtype=source.dtype, pin_memory=source.is_cuda)
                copies[key] = copy.copy_(source, non_blocking=source.is_cuda)
        self._copies = {place: copy for place, copy in self._copies.items() if place[0] != file}
        self._copies |= {(file, key): copy for key, copy in copies.items()}
        return copies

    def _write(self, folder: Path, contents: Contents, protected_step: int | None, group: Any) -> None:
        staging = staging_for(folder)
        try:
            with writing(folder):
                if contents.shards:
                    write_shards(contents.shards, staging / SHARDS, group)
                if self._ranks.is_main:
                    staging.mkdir(parents=True, exist_ok=True)
                    for name, tensors in contents.tensor_files.items():
                        write_tensors(tensors, staging / name)
                    for name, text in contents.text_files.items():
                        (staging / name).write_text(text, encoding="utf-8")
                    checkpoints.publish(staging, folder, contents.manifest)
                    checkpoints.prune(self._parent, self._keep, protected_step)
        except Exception as error:
            self.failure = error
            if self._ranks.is_main:
                shutil.rmtree(staging, ignore_errors=True)
