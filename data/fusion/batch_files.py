"""Batch files: `.pt` dicts of N points with V views each. `docs/reference/fusion.md` lists the keys."""

import pickle
import struct
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engines.errors import InputError
from engines.files import digest

CUE_NAMES = ("angle", "distance", "contrast", "sharpness", "snr", "saturation")
UNLABELLED = 255
PER_POINT_KEYS = ("visibility", "logits", "mask", "target", "coords_int", "point_index")

# What rebuilding a numeric NumPy array takes, under its names in NumPy 1 and 2. None of these runs other code.
_NUMPY_BUILDERS = (np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0])
_NUMPY_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
    *(
        (f, f"numpy.{core}.multiarray.{getattr(f, '__name__', '')}")
        for f in _NUMPY_BUILDERS
        for core in ("core", "_core")
    ),
]


@dataclass
class Views:
    """Where `mask` is false, `cues` and `probs` may hold anything, NaN included."""

    cues: Tensor  # (N, V, F) float32
    probs: Tensor  # (N, V, C) float32
    mask: Tensor  # (N, V), true for a real view
    target: Tensor  # (N,) int64, UNLABELLED where there is nothing to learn or score


def join_views(parts: list[Views]) -> Views:
    if len(parts) == 1:
        return parts[0]
    return Views(*(torch.cat(tensors) for tensors in zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class Selection:
    """What a model takes from a file."""

    cues: Sequence[str] = CUE_NAMES
    max_views: int = 8
    num_classes: int | None = None  # unset: whatever the file has
    ignore_labels: Sequence[int] = ()
    file_cues: Sequence[str] = CUE_NAMES  # the columns of a file without `feature_names`


class BatchFile:
    """One file's contents, checked as they are asked for."""

    def __init__(self, path: Path, contents: Mapping[str, Any] | None = None, lazy: bool = False) -> None:
        """`lazy` maps the tensors in place of reading them, for a look at the small keys."""
        self.path = path
        self.contents = self._load(lazy) if contents is None else contents
        self.num_points, self.num_views, self.num_classes = self._tensor("logits", None, None, None).shape

    def views(self, selection: Selection, with_target: bool = True) -> Views:
        if self.num_views < selection.max_views:
            raise self._error("logits", f"has {self.num_views} view slots. Set task.max_views={self.num_views}")
        if selection.num_classes not in (None, self.num_classes) or self.num_classes > UNLABELLED:
            raise self._error(
                "logits",
                f"has {self.num_classes} classes, not {selection.num_classes or 'at most 255'}. Use scores from one "
                "2D network throughout, with a name in task.class_names for each of its classes",
            )
        mask = self._tensor("mask", self.num_points, self.num_views)[:, : selection.max_views].bool()
        target = self._target(selection) if with_target else torch.full((self.num_points,), UNLABELLED)
        return Views(self._cues(selection, mask), self._probabilities(mask), mask, target)

    def coordinates(self) -> NDArray[np.float64]:
        """(N, 3), in float64 throughout: float32 loses decimetres in UTM."""
        xyz = self._tensor("coords_int", self.num_points, 3).double() * self.scales()
        for key in ("coords_offset", "coords_tile_offset"):
            if key == "coords_offset" or self.contents.get(key) is not None:
                offset = self._as_tensor(key).double()
                if offset.shape not in ((3,), (1, 3), (self.num_points, 3)):
                    raise self._error(key, f"has the shape {tuple(offset.shape)}. Save it as (3,) or (N, 3)")
                xyz += offset
        return xyz.numpy()

    def scales(self) -> Tensor:
        """(1, 1) or (N, 1)."""
        scales = self._as_tensor("coords_scale").double().reshape(-1, 1)
        if len(scales) not in (1, self.num_points) or not (scales > 0).all():
            raise self._error("coords_scale", "must be one positive number, or one for each point")
        return scales

    def point_index(self) -> NDArray[np.int64] | None:
        return self._tensor("point_index", self.num_points).long().numpy() if "point_index" in self.contents else None

    def class_names(self) -> list[str]:
        return [str(name) for name in self.contents.get("class_names", range(self.num_classes))]

    def names(self, key: str) -> list[str]:
        """`tile_name` or `source_path`: one string, or one for each point. Empty strings when the key is absent."""
        value = self.contents.get(key, "")
        value = value.tolist() if isinstance(value, np.ndarray) else value
        names = [value] if isinstance(value, str) else value
        is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        if not is_list or len(names) not in (1, self.num_points):
            raise self._error(key, "must be one string, or one for each point")
        return list(names)

    def _load(self, lazy: bool) -> Mapping[str, Any]:
        try:
            with torch.serialization.safe_globals(_NUMPY_GLOBALS):
                mapped = lazy and zipfile.is_zipfile(self.path)
                contents = torch.load(self.path, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{self.path} is damaged, or holds objects that are unsafe to load. "
                "Save it again with only tensors, numbers, strings and lists."
            ) from error
        except (OSError, RuntimeError, EOFError, ValueError, LookupError, struct.error) as error:
            raise InputError(f"{self.path} is truncated or not a PyTorch file. Prepare or copy it again.") from error
        if not isinstance(contents, dict):
            raise InputError(f"{self.path} holds a {type(contents).__name__}. A batch file is a dict of tensors.")
        return contents

    def _error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.path}: '{key}' {problem}.")

    def _as_tensor(self, key: str) -> Tensor:
        value = self.contents.get(key)
        if value is None:
            raise self._error(key, f"is missing. The file has: {', '.join(map(str, self.contents))}")
        try:  # through NumPy, so that Python floats stay 64-bit
            return value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        except (TypeError, ValueError) as error:
            raise self._error(key, "is not numeric. Save it as a tensor") from error

    def _tensor(self, key: str, *shape: int | None) -> Tensor:
        tensor = self._as_tensor(key)
        if tensor.ndim != len(shape) or any(
            size not in (None, got) for size, got in zip(shape, tensor.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise self._error(key, f"has the shape {tuple(tensor.shape)}. Save it with the shape ({wanted})")
        return tensor

    def _cues(self, selection: Selection, mask: Tensor) -> Tensor:
        if not selection.cues:
            return torch.empty(*mask.shape, 0)
        cues = self._tensor("visibility", self.num_points, self.num_views, None)[:, : mask.shape[1]].float()
        names = [str(name) for name in self.contents.get("feature_names", selection.file_cues)]
        if len(names) != cues.shape[2]:
            problem = (
                f"has {cues.shape[2]} cues, but {len(names)} names. Name them in 'feature_names' or task.file_cues"
            )
            raise self._error("visibility", problem)
        if missing := [name for name in selection.cues if name not in names]:
            raise self._error("visibility", f"has no cue '{missing[0]}'. Choose task.cues from: {', '.join(names)}")
        if names != list(selection.cues):
            cues = cues[:, :, [names.index(name) for name in selection.cues]]
        if not cues.sum().isfinite() and not cues[mask].isfinite().all():
            raise self._error("visibility", "is NaN or infinite in a real view. Fix the cue, or mask the view")
        return cues

    def _probabilities(self, mask: Tensor) -> Tensor:
        probs, kind = self._as_tensor("logits")[:, : mask.shape[1]].float(), self.contents.get("score_kind", "probs")
        if kind not in ("probs", "logits"):
            raise self._error("score_kind", f"is {kind!r}. Set it to 'probs' or 'logits'")
        if kind == "logits":
            probs = probs.softmax(-1)
        with torch.autocast("cpu", enabled=False):
            totals = probs @ torch.ones(self.num_classes)  # several times faster than a sum over a short axis
        is_negative = probs.numel() and not probs.min() >= 0 and (probs[mask] < 0).any()
        if is_negative or (mask & ~((totals - 1).abs() < 0.02)).any():
            problem = "has real views whose scores are not probabilities that sum to 1"
            raise self._error("logits", f"{problem}. If they are logits, add the key score_kind='logits'")
        return probs

    def _target(self, selection: Selection) -> Tensor:
        if "target" not in self.contents:
            fix = "Prepare a cloud with labels, named by task.prepare.label_field; without any, infer with fusion/mean"
            raise self._error("target", f"is missing. {fix}")
        target = self._tensor("target", self.num_points).long()
        for label in selection.ignore_labels:
            target = target.masked_fill(target == label, UNLABELLED)
        unknown = target[((target < 0) | (target >= self.num_classes)) & (target != UNLABELLED)]
        if len(unknown):
            raise self._error(
                "target",
                f"has the label {int(unknown[0])}, but the scores cover classes 0 to {self.num_classes - 1}. List it "
                "in task.ignore_labels, or map the cloud's ids with task.prepare.label_ids",
            )
        return target


def write_batch_file(path: Path, contents: Mapping[str, Any], rows: Tensor) -> None:
    """Save these rows of a tile."""
    kept = {key: value[rows] if key in PER_POINT_KEYS else value for key, value in contents.items()}
    if isinstance(sources := contents["source_path"], list):
        kept["source_path"] = [sources[row] for row in rows.tolist()]
    torch.save(kept, path)


def tensor_checksums(path: Path) -> list[int]:
    """As stored in the file, which tell its content without reading it."""
    try:
        with zipfile.ZipFile(path) as archive:
            return [entry.CRC for entry in archive.infolist() if "/data/" in entry.filename]
    except zipfile.BadZipFile:  # PyTorch's older format, or a damaged file that reading will name
        return []


class BatchFiles:
    """A dataset whose samples are whole files.

    Files that a run prepares for itself differ in their last bits between processors. `origins` then gives, for each
    file's path, a digest of what it was made from, and stands for its content.
    """

    def __init__(self, paths: Sequence[Path], selection: Selection, origins: Mapping[Path, str] | None = None) -> None:
        self.paths, self.selection, self._origins = paths, selection, origins or {}

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Views:
        return BatchFile(self.paths[index]).views(self.selection)

    def sample_name(self, index: int) -> str:
        return str(self.paths[index])

    def fingerprint(self) -> str:
        contents = (self._origins.get(path) or tensor_checksums(path) or [path.stat().st_size] for path in self.paths)
        return digest(*(repr((path.name, content)) for path, content in zip(self.paths, contents, strict=True)))[:16]

    def files(self) -> list[Path]:
        return [path for path in self.paths if path not in self._origins]
