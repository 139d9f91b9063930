"""Prepared cases on disk, so that a large one is preprocessed once and a sample reads only its own voxels.

An entry is named by a digest of the case's files and of everything else that decides it, and appears whole or not at
all. So an interrupted preparation goes on where it stopped, runs can share a store, and deleting it loses only time.
"""

import json
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.formats.decathlon import Case
from data.formats.scans import Grid, channel_number, scan_files
from data.volume.augmentation import Source
from data.volume.case_summary import CaseSummary
from data.volume.intensity import Standardisation
from data.volume.plan import Placed
from engines.errors import RunFailed
from engines.files import content_digests, digest, staged

_VERSION = 3  # raise it when preparation gives other values, or entries change their form
_ABANDONED_SECONDS = 3600
_ARRAYS = ("image", "classes", "target")
_WRITING: dict[Path, threading.Lock] = defaultdict(threading.Lock)  # two cases with the same content share an entry

Prepared = tuple[Placed, Source]


@dataclass(frozen=True, kw_only=True)
class StoredSource(Source):
    """Its tensors are mapped from `folder`, and what `Source` derives from all voxels is read from there too."""

    folder: Path

    @cached_property
    def centres(self) -> list[Tensor]:
        rows = _mapped(self.folder / "centres.npy")
        return list(rows[:, 1:].long().split(rows[:, 0].unique_consecutive(return_counts=True)[1].tolist()))

    @cached_property
    def annotated(self) -> Tensor:
        return _mapped(self.folder / "annotated.npy")

    @cached_property
    def surroundings(self) -> Tensor:
        return _mapped(self.folder / "surroundings.npy")

    @cached_property
    def sparse(self) -> list[Tensor]:
        return [_mapped(self.folder / f"sparse_{name}.npy") for name in _ARRAYS[: len(self.tensors)]]


@dataclass(frozen=True)
class Store:
    folder: Path

    def summary(self, case: Case, settings: Any, make: Callable[[], CaseSummary]) -> CaseSummary:
        """What `make` returns. `settings` are JSON values: all but the case's files that it depends on."""
        path = self.folder / "checks" / f"{self._key(case, settings)}.json"
        with _WRITING[path]:
            with suppress(OSError, ValueError):  # not there yet, or cut short
                return CaseSummary(**json.loads(path.read_bytes()))
            summary = make()
            with self._writing(path) as partial:
                path.unlink(missing_ok=True)
                partial.write_text(json.dumps(asdict(summary)))
        return summary

    def entry(self, case: Case, settings: Any, stamped: bool) -> Path:
        """Where the prepared case belongs. A `stamped` one keeps `Source.surroundings` too."""
        return self.folder / "cases" / self._key(case, [settings, stamped])

    def prepared(self, entry: Path, make: Callable[[], Prepared], stamped: bool) -> Prepared:
        """What `make` returns, with tensors that are read as they are touched."""
        with _WRITING[entry]:
            if entry.exists():
                try:
                    return _load(entry)
                except (FileNotFoundError, EOFError, ValueError):  # cut short by a power failure, or partly deleted
                    shutil.rmtree(entry, ignore_errors=True)
            prepared = make()
            with self._writing(entry) as folder:
                _save(folder, *prepared, stamped)
        return _load(entry)

    def remove_abandoned(self) -> None:
        """What killed processes were writing."""
        for path in self.folder.glob("cases/.partial.*"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(path)

    def _key(self, case: Case, settings: Any) -> str:
        content = [scan and sorted(content_digests(scan_files(scan))) for scan in (*case.images, case.label)]
        numbers = [channel_number(scan) for scan in case.images]
        return digest(json.dumps([_VERSION, content, numbers, settings], sort_keys=True))[:32]

    @contextmanager
    def _writing(self, target: Path) -> Iterator[Path]:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with staged(target, first_wins=True) as path:
                yield path
        except OSError as error:
            raise RunFailed(
                f"Prepared cases cannot be written to {self.folder} ({error}). Make room there, or set task.cache_dir "
                "to another folder. What is finished is kept."
            ) from error


def _save(folder: Path, placed: Placed, source: Source, stamped: bool) -> None:
    folder.mkdir()
    rows = [torch.nn.functional.pad(voxels, (1, 0), value=group) for group, voxels in enumerate(source.centres)]
    arrays = {
        **dict(zip(_ARRAYS, source.tensors, strict=False)),
        **{f"sparse_{name}": tensor for name, tensor in zip(_ARRAYS, source.sparse, strict=False)},
        **({"surroundings": source.surroundings} if stamped else {}),
        "centres": torch.cat([torch.empty(0, 4, dtype=torch.long), *rows]).int(),
        "annotated": source.annotated,
    }
    for name, tensor in arrays.items():
        np.save(folder / f"{name}.npy", tensor.contiguous().numpy())
    facts = {
        "bytes": {f"{name}.npy": (folder / f"{name}.npy").stat().st_size for name in arrays},
        "standardise": {name: tensor.tolist() for name, tensor in vars(placed.standardise).items()},
        "geometry": [array.tolist() for array in (placed.grid.affine, placed.origin, placed.step)],
        "placed": {name: getattr(placed, name) for name in ("axes", "is_straightened", "flat_axes")},
        "source": {name: getattr(source, name) for name in ("is_template", "flat_axes", "ignored")},
    }
    (folder / "facts.json").write_text(json.dumps(facts))


def _load(folder: Path) -> Prepared:
    facts = json.loads((folder / "facts.json").read_bytes())
    if any((folder / name).stat().st_size != size for name, size in facts["bytes"].items()):
        raise EOFError(folder)
    image, classes, target = (_mapped(folder / f"{n}.npy") if f"{n}.npy" in facts["bytes"] else None for n in _ARRAYS)
    assert image is not None and classes is not None
    affine, origin, step = map(np.array, facts["geometry"])
    grid = Grid(tuple(classes.shape), affine)
    standardise = Standardisation(**{name: torch.tensor(values) for name, values in facts["standardise"].items()})
    placed = Placed(image, standardise, grid, origin=origin, step=step, **facts["placed"])
    return placed, StoredSource(image, classes, grid.spacing, target, folder=folder, **facts["source"])


def _mapped(path: Path) -> Tensor:
    return torch.from_numpy(np.load(path, mmap_mode="c"))  # copy-on-write, because torch has no read-only tensors
