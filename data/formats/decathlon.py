"""Datasets of volumes in the Medical Segmentation Decathlon or nnU-Net v2 layout, and their splits."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from data.formats.dataset_json import Description, read_description
from data.formats.scans import VOLUME_SUFFIXES, find_scans, group_channels, scan_files, volume_stem
from data.formats.scans.dicom_series import series_at
from data.formats.scans.files import volume_suffix
from data.formats.scans.finding import find_dicom_labels
from data.formats.scans.segments import SEGMENTS_SUFFIX
from data.formats.text import read_json
from data.split_names import SPLITS, split_named
from engines.errors import InputError
from engines.files import digest

HoldOut = Callable[..., tuple[list[int], list[int]]]  # `Task.hold_out`

_PATIENT = re.compile(r"(?<![a-z])(sub-[a-z0-9]+|(?:subj|subject|patient)[-_]?\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Case:
    name: str
    images: tuple[Path, ...]  # one scan, which may be 4D, or one per channel
    label: Path | None
    made_from: str = ""  # the settings that generated it, if its bytes may differ between processors

    @cached_property
    def files(self) -> tuple[Path, ...]:
        return tuple(file for scan in (*self.images, self.label) if scan for file in scan_files(scan))


@dataclass(frozen=True)
class Layout:
    root: Path
    cases: list[Case]  # of imagesTr, sorted by name
    test_cases: list[Case]  # those of imagesTs that have a file in labelsTs
    description: Description  # empty without a dataset.json


@dataclass(frozen=True)
class Splits:
    cases: dict[str, list[Case]]  # "train", and "val" and "test" where they are not empty
    pairs: dict[str, list[tuple[Case, Case]]] = field(default_factory=dict)  # split -> (fixed, moving)


def read_layout(root: Path) -> Layout:
    """`imagesTr/`, with optional `labelsTr/`, `imagesTs/`, `labelsTs/` and `dataset.json`."""
    if not (root / "imagesTr").is_dir():
        raise InputError(f"{root} has no imagesTr folder. Point at a dataset in the Decathlon or nnU-Net layout.")
    path = root / "dataset.json"
    description = read_description(path)
    listed = [Case(volume_stem(image), (image,), label) for image, label in description.listed]
    cases = find_cases(root / "imagesTr", root / "labelsTr")
    if listed and all(case.images[0].exists() for case in listed):
        cases = sorted(listed, key=lambda case: case.name)
    elif listed:
        # nnU-Net v1 lists `case.nii.gz` but stores `case_0000.nii.gz`.
        found = {case.name: case for case in cases}
        if missing := [case for case in listed if case.name not in found]:
            faults = (f"{path} lists {case.images[0]}, which does not exist." for case in missing)
            raise InputError("\n".join(faults) + " Restore each, or drop its entry.")
        cases = [found[name] for name in sorted(case.name for case in listed)]
    tests = find_cases(root / "imagesTs", root / "labelsTs") if (root / "labelsTs").is_dir() else []
    tests = [case for case in tests if case.label]
    return Layout(root, cases, tests, description)


def find_cases(images: Path, labels: Path | None = None) -> list[Case]:
    """The scans in the tree `images`, each with its file in `labels`, if there is one.

    That has the scan's name, or is a DICOM SEG or RTSTRUCT that refers to its series.
    """
    found, drawn = (find_scans(labels), find_dicom_labels(labels)) if labels and labels.is_dir() else ([], {})
    label_files = {name: scans[0].path for name, scans in group_channels(found, {s.stem for s in found}).items()}
    scans = [scan for scan in find_scans(images) if not scan.name.lower().endswith(SEGMENTS_SUFFIX)]
    if not scans:
        raise InputError(
            f"{images} holds no DICOM series and no {', '.join(VOLUME_SUFFIXES)} file. Point at a folder of scans."
        )
    cases = []
    for name, channels in group_channels(scans, {*label_files, *drawn}).items():
        rivals = drawn.get(name) or drawn.get(channels[0].series_uid, [])
        if len(rivals) > 1:
            raise InputError(f"{rivals[0]} and {rivals[1]} both hold labels of {channels[0].path}. Move one away.")
        label = rivals[0] if rivals else label_files.get(name)
        paths = tuple(scan.path for scan in channels)
        cases.append(Case(name, paths, None if label in paths and drawn else label))
    return cases


def read_splits(
    layout: Layout,
    fold: int | Literal["all"] | None = None,
    folds: int = 5,
    hold_out: HoldOut | None = None,
    group_by: str = "auto",
) -> Splits:
    """The splits of `splits.json` (or nnU-Net's `splits_final.json`), else fold 0 of `folds`.

    The file is one object, or a list with one per fold. It maps train, val and test to case names or to the numbers
    that end them, and `<split>_pairs` to [fixed, moving] lists. Given a `fold` and no such list, the cases outside the
    test split are dealt into `folds` folds by a hash of their names. The fold "all" trains on all of those.

    Give a task's `hold_out`, so that a dealt split is stored, and keeps copies and each of `patients` on one side.
    """
    path = next((p for name in ("splits.json", "splits_final.json") if (p := layout.root / name).exists()), None)
    stated = read_json(path) if path else {}
    if fold == "all":
        test = read_splits(layout).cases.get("test", [])
        return Splits({"train": [case for case in layout.cases if case not in test]} | ({"test": test} if test else {}))
    if isinstance(stated, list):
        if not 0 <= (fold or 0) < len(stated):
            raise InputError(f"{path} has {len(stated)} folds, numbered from 0, so there is no fold {fold}.")
        stated, fold = stated[fold or 0], None
    cases, pairs = _resolve_splits(stated, layout, path) if path else ({}, {})
    cases["test"] = cases.get("test") or layout.test_cases
    if not cases.get("train"):
        held_out = [*cases.get("val", []), *cases["test"]]
        cases["train"] = [case for case in layout.cases if case not in held_out]
        fold = 0 if fold is None and "val" not in cases else fold
    if fold is not None:
        cases["train"], cases["val"] = _deal([*cases["train"], *cases.get("val", [])], fold, folds, hold_out, group_by)
    return Splits({name: cases[name] for name in SPLITS if cases.get(name) or name == "train"}, pairs)


def patients(cases: Sequence[Case], group_by: str = "auto") -> list[str | None]:
    """Whose each case is, where that is known.

    "auto" takes a DICOM patient ID, else a part of the name such as `sub-01` or `patient12`. "none" takes nothing.
    Anything else is a regular expression: its first group, or else its match, in the name.
    """
    if group_by == "none":
        return [None] * len(cases)
    matches = [re.search(_PATIENT if group_by == "auto" else group_by, case.name) for case in cases]
    named = [found[min(found.re.groups, 1)] if found else None for found in matches]
    if group_by != "auto":
        if None in named:
            raise InputError(f"task.group_by is '{group_by}', which finds nothing in {cases[named.index(None)].name}.")
        return named
    ids = [None if volume_suffix(case.images[0]) else series_at(case.images[0])[0].patient for case in cases]
    is_placeholder = len(set(ids) - {None, ""}) < 2  # what an anonymiser wrote into every file
    return [patient if patient and not is_placeholder else name for patient, name in zip(ids, named, strict=True)]


def _deal(
    cases: Sequence[Case], fold: int, folds: int, hold_out: HoldOut | None, group_by: str
) -> tuple[list[Case], list[Case]]:
    def draw(candidates: Sequence[int]) -> list[int]:
        if len(candidates) == 1 < len(cases):
            raise InputError(
                f"No case can be held out: all {len(cases)} are copies, or of one patient. Add others, or set "
                "task.fold=all or task.group_by=none."
            )
        shuffled = sorted(candidates, key=lambda index: digest(cases[index].name.encode(errors="replace")))
        return shuffled[fold::folds] if len(cases) > 1 else []

    if hold_out:
        names, files = [case.name for case in cases], [scan_files(case.images[0])[-1] for case in cases]
        train, val = hold_out(names, draw, groups=patients(cases, group_by), files=files)
    else:
        val = sorted(draw(range(len(cases))))
        train = sorted({*range(len(cases))} - {*val})
    return [cases[index] for index in train], [cases[index] for index in val]


def _resolve_splits(
    stated: Any, layout: Layout, path: Path
) -> tuple[dict[str, list[Case]], dict[str, list[tuple[Case, Case]]]]:
    known: dict[str | int, list[Case]] = defaultdict(list)
    for case in (*layout.cases, *layout.test_cases):
        known[case.name].append(case)
        if number := re.search(r"\d+$", case.name):
            known[int(number[0])].append(case)

    def find(entry: Any) -> Case:
        name = str(entry).strip()
        matches = known.get(name) or known.get(int(name) if name.isdecimal() else volume_stem(Path(name)), [])
        if len(matches) != 1:
            raise InputError(
                f"{path} names the case {entry!r}, which matches {len(matches)} cases of {layout.root}. "
                f"Use names such as {layout.cases[0].name!r}."
            )
        return matches[0]

    expected = f'{path} should look like {{"train": ["case_1", "case_2"], "val": ["case_3"], "test": ["case_4"]}}.'
    if not isinstance(stated, dict):
        raise InputError(expected)
    named = {(split_named(key) if isinstance(value, list) else None) or key: value for key, value in stated.items()}
    if len(named) < len(stated) or not named.keys() & SPLITS:
        raise InputError(expected)
    stated = named
    lists = {*SPLITS, *(f"{name}_pairs" for name in SPLITS)}
    for key, value in stated.items():
        if (key in lists) != isinstance(value, list):
            raise InputError(f"{expected} Its entry {key!r} does not fit.")
    cases = {name: [find(entry) for entry in stated[name]] for name in SPLITS if name in stated}
    seen: dict[Case, str] = {}
    for name, members in cases.items():
        for case in members:
            if case in seen:
                raise InputError(f"{path} lists {case.name} in {seen[case]} and again in {name}. Keep one.")
            seen[case] = name
    pairs = {name: stated[f"{name}_pairs"] for name in SPLITS if f"{name}_pairs" in stated}
    if not all(isinstance(pair, list) and len(pair) == 2 for listed in pairs.values() for pair in listed):
        raise InputError(f"{path} has a pair that is not [fixed, moving]. Give two cases per pair.")
    return cases, {name: [(find(fixed), find(moving)) for fixed, moving in listed] for name, listed in pairs.items()}
