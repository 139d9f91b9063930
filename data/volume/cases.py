"""A case's labels: finding them, laying them on a grid, and turning their ids into class indices."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.contrib.concurrent import thread_map

from data.formats.decathlon import Case, find_cases
from data.formats.scans import Grid, Reorientation, Volume, read_image, read_labels, volume_stem
from data.formats.scans.files import label_header, read_segment_names
from data.volume.resampling import copied_onto, covered_by, on_grid
from engines.errors import InputError, warn
from models.warping import resample_labels

T = TypeVar("T")
# Labels are laid on their scan through the two headers. `check` also refuses what looks like a damaged header, and
# `voxels` gives labels the header of their scan.
LabelPlacement = Literal["check", "header", "voxels"]


@dataclass(frozen=True)
class LabelRules:
    placement: LabelPlacement = "header"
    segment_ids: Mapping[str, int] = field(default_factory=dict)  # by lower-case name, for files that name segments
    ignore_id: int | None = None


def paired_cases(images: str | Path, labels: str | Path) -> list[Case]:
    """From a scan and its labels, or from two folders with matching names."""
    image_path, label_path = Path(images).expanduser(), Path(labels).expanduser()
    if not image_path.is_dir() or label_path.is_file():  # a folder may be one DICOM series
        return [Case(volume_stem(image_path), (image_path,), label_path)]
    if not label_path.is_dir():
        raise InputError(f"{image_path} is a folder, but {label_path} is not. Give two files or two folders.")
    return find_cases(image_path, label_path)


def map_cases(func: Callable[[Case], T], cases: Sequence[Case], workers: int, doing: str) -> list[T]:
    """Threads suffice: the time goes to zlib, NumPy and torch, which let go of the interpreter's lock."""
    threads = min(workers, os.cpu_count() or 1)
    return thread_map(func, cases, max_workers=threads, desc=doing, unit="case", delay=10, mininterval=10)


def segments_by_id(cases: Iterable[Case], wanted: Sequence[str] = ()) -> dict[int, str]:
    """The segments that label files name. Each keeps the id that it first had, unless that is taken.

    If all are among the `wanted` names, those are numbered from 1 instead. So they are if DICOM labels, which often
    outline far more than is to be learnt, have all of them.
    """
    names: dict[int, str] = {}
    is_dicom = False
    for case in cases:
        is_dicom |= bool(case.label and label_header(case.label))
        with suppress(InputError):  # the check of all cases reports it
            for label, name in (read_segment_names(case.label) if case.label else {}).items():
                if name.casefold() not in map(str.casefold, names.values()):
                    names[max(names) + 1 if label in names else label] = name
    found, asked = {*map(str.casefold, names.values())}, {*map(str.casefold, wanted)}
    if found and asked and (found <= asked or (is_dicom and asked <= found)):
        return dict(enumerate(wanted, 1))
    return dict(sorted(names.items()))


def open_truth(case: Case, scan: Grid, continuous: bool, rules: LabelRules) -> Volume:
    """Label ids, or a continuous target, on its own grid."""
    if case.label is None:
        raise InputError(f"{case.images[0]} has no label file named {case.name}. Add one, or move the image away.")
    if continuous:
        truth = read_image(case.label, order="K")
    else:
        drawn_on = scan if rules.placement == "check" else replace(scan, series=None)  # whatever its UIDs say
        truth = read_labels(case.label, order="K", scan=drawn_on, wanted=rules.segment_ids)
    if truth.names:
        truth = replace(truth, array=_renumbered(truth, rules.segment_ids))
    if rules.placement != "voxels":
        return truth
    if truth.grid.shape != scan.shape:
        raise InputError(
            f"{case.label} has the shape {truth.grid.shape} and its scan {scan.shape}, so task.label_placement=voxels "
            "cannot match them. Resample the labels to the scan."
        )
    return replace(truth, grid=scan)


def lay_truth(case: Case, truth: Volume, scan: Grid, grid: Grid) -> NDArray[Any]:
    """0 wherever there is no scan."""
    if truth.grid.matches(grid) and truth.grid.matches(scan):
        return truth.array
    laid = copied_onto(truth, grid)
    if laid is None and truth.array.dtype.kind == "f":
        laid = on_grid(truth, grid)
    elif laid is None:
        compact = truth.array.astype(np.uint8 if truth.array.max() < 256 else np.int32, order="C")
        laid = resample_labels(torch.from_numpy(compact), grid.indices_in(truth.grid), grid.shape).numpy()
        laid = laid.astype(np.int32, copy=False)
    if not truth.grid.matches(scan):
        laid = laid * covered_by(scan, grid)
    if truth.array.any() and not laid.any():
        raise InputError(f"{case.label} lies wholly outside {case.images[0]}. Check that their affines agree.")
    return laid


def header_fault(case: Case, labels: Grid, scan: Grid) -> str | None:
    """Labels with their scan's shape were drawn on its voxels, so a header that puts them elsewhere is damaged."""
    if case.label and label_header(case.label):
        return None  # its UIDs say which scan it belongs to, and its empty slices are not stored
    ours, theirs = (Reorientation(grid).grid for grid in (labels, scan))
    corners = np.array([[*(np.array(ours.shape) - 1) * corner, 1] for corner in np.ndindex(2, 2, 2)]).T
    if ours.shape == theirs.shape and np.abs(ours.indices_in(theirs) @ corners - corners).max() < 0.5:
        return None
    if sorted(labels.shape) == sorted(scan.shape):
        distance = np.linalg.norm((ours.affine - theirs.affine) @ corners, axis=0).max()
        cause = f"has the shape of its scan, but its header puts it up to {distance:.3g} mm away"
    elif labels.header is not None and not (labels.header["qform_code"] or labels.header["sform_code"]):
        cause = f"has no position in its header, and the shape {labels.shape} where its scan has {scan.shape}"
    else:
        return None
    return (
        f"{case.label} {cause}. Give it the scan's header, or set task.label_placement to voxels (it was drawn on the "
        "scan's voxels) or header (both headers are right)."
    )


def class_indices(
    ids: NDArray[Any], label_ids: Sequence[int], case: Case, ignore_id: int | None = None
) -> NDArray[Any]:
    """Each voxel's place in `label_ids`. The ignore label takes the place after the last."""
    known = np.array([*label_ids, *([] if ignore_id is None else [ignore_id])])
    is_transposed = ids.flags.f_contiguous
    values, lengths = runs(ids.T if is_transposed else ids)
    if (unknown := np.setdiff1d(values, known)).size:
        raise InputError(
            f"{case.label} has the label ids {unknown[:8].tolist()}, but the model knows {list(label_ids)}. "
            "Renumber the labels to match the model's."
        )
    order = np.argsort(known)
    classes = np.repeat(order[np.searchsorted(known[order], values)].astype(class_dtype(len(known))), lengths)
    return classes.reshape(ids.shape, order="F" if is_transposed else "C")


def runs(ids: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """The value and length of each run of equal voxels, in C order. A label map has far fewer runs than voxels."""
    flat = ids.ravel()
    starts = np.r_[0, np.flatnonzero(flat[1:] != flat[:-1]) + 1]
    return flat[starts], np.diff(starts, append=flat.size)


def class_dtype(classes: int) -> type[np.integer[Any]]:
    return np.uint8 if classes <= 256 else np.int16


def _renumbered(labels: Volume, segment_ids: Mapping[str, int]) -> NDArray[Any]:
    """Slicer numbers segments in the order of drawing, so their names decide, where the model has them."""
    wanted = {label: segment_ids.get(name.casefold(), label) for label, name in labels.names.items()}
    unknown = [name for name in labels.names.values() if name.casefold() not in segment_ids]
    mismatch = f"{labels.source} has the segments {unknown}, but the classes are {list(segment_ids)}."
    if all(old == new for old, new in wanted.items()):
        if unknown and segment_ids:
            warn(f"{mismatch} Their label values are taken as ids.")
        return labels.array
    if unknown:
        raise InputError(f"{mismatch} Rename or delete them.")
    renumbered = np.zeros_like(labels.array)
    for old, new in wanted.items():
        renumbered[labels.array == old] = new
    return renumbered
