"""A frozen backbone's features, computed once and kept on disk."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info
from tqdm import tqdm

from data.image.labelled import ClassificationDataset
from engines import UserError
from engines.errors import InputError
from engines.files import digest, staged
from models.image.backbones import Backbone

log = logging.getLogger("stepkeel.data")

_VERSION = 1  # of what turns a file into features; raise it when that changes


class FeatureCache:
    """One file for each entry, written whole or not at all, so any number of processes can fill and read it at once.

    `identity` holds what decides all entries alike: the weights and the view. An entry's key names its content.
    With `as_maps`, entries are (width, h, w) in half precision, else (width,).
    """

    def __init__(
        self, root: Path, identity: Any, load: Callable[[], Backbone], device: torch.device, as_maps: bool
    ) -> None:
        self.folder = root / digest(json.dumps([_VERSION, as_maps, identity], sort_keys=True))[:24]
        self._load, self._device, self._as_maps = load, device, as_maps
        self._backbones: dict[torch.device, Backbone] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_backbones": {}}

    def get(self, key: str, pixels: Callable[[], Tensor]) -> Tensor:
        """`pixels` gives (bands, H, W), and is called only if the entry is missing or damaged."""
        try:
            return torch.from_numpy(np.load(self._path(key))).float()
        except (ValueError, EOFError):
            self._path(key).unlink(missing_ok=True)
        except OSError:
            pass
        return self._compute([key], pixels()[None])[0].float()

    def fill(self, keys: Sequence[str], pixels: Callable[[int], Tensor], rank: int, ranks: int, workers: int) -> None:
        """This rank's share. Batches are cut before asking what is missing, because a batch's size can move a last
        bit, and an interrupted filling should give what a whole one does.
        """
        size = 1 if self._as_maps else 16
        distinct = list({key: index for index, key in reversed(list(enumerate(keys)))}.values())[::-1]
        batches = [distinct[start : start + size] for start in range(0, len(distinct), size)][rank::ranks]
        missing = ([index for index in batch if not self._path(keys[index]).exists()] for batch in batches)
        batches = list(filter(None, missing))
        if not batches:
            return
        log.info(f"Computing the backbone's features once, into {self.folder}.")
        loader: DataLoader[Any] = DataLoader(
            _Readable(pixels), batch_sampler=batches, collate_fn=list, num_workers=workers
        )
        shown = tqdm(loader, "Features", leave=False, disable=True if rank else None)
        for batch, views in zip(batches, shown, strict=True):
            if read := {keys[index]: view for index, view in zip(batch, views, strict=True) if view is not None}:
                self._compute(list(read), torch.stack(list(read.values())))
        self._backbones.clear()

    def _path(self, key: str) -> Path:
        name = digest(key)[:32]
        return self.folder / name[:2] / f"{name[2:]}.npy"

    def _compute(self, keys: Sequence[str], pixels: Tensor) -> Tensor:
        device = torch.device("cpu") if get_worker_info() else self._device  # a forked worker has no GPU
        if device not in self._backbones:
            self._backbones[device] = self._load().to(device)
        backbone, pixels = self._backbones[device], pixels.to(device)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            features = (backbone.feature_map(pixels).half() if self._as_maps else backbone(pixels)).cpu()
        for key, entry in zip(keys, features, strict=True):
            path = self._path(key)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with staged(path, first_wins=True) as unfinished:
                    np.save(unfinished, entry.contiguous().numpy())
            except OSError as error:
                raise UserError(
                    f"Features cannot be written to {self.folder}: {error}. Make room, or set task.cache_dir."
                ) from error
        return features


class CachedImages:
    """A dataset's samples with their features in place of their pixels."""

    def __init__(self, images: ClassificationDataset, cache: FeatureCache) -> None:
        self.images, self.cache = images, cache
        self.keys = images.contents()
        self.sample_name, self.fingerprint, self.files = images.sample_name, images.fingerprint, images.files

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int | Tensor]:
        return self.cache.get(self.keys[index], partial(self.images.view, index)), self.images.target(index)


class _Readable(Dataset[Tensor | None]):
    """A bad file is left for training to meet, which names it and may be allowed to skip it."""

    def __init__(self, pixels: Callable[[int], Tensor]) -> None:
        self._pixels = pixels

    def __getitem__(self, index: int) -> Tensor | None:
        with suppress(InputError):
            return self._pixels(index)
        return None
