"""What an input folder holds: pairs to register, or images to make variants of."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from data.deform.image_files import with_parts
from data.deform.pairs import PairFiles, list_pairs
from data.deform.scans import ScanFiles
from data.formats.decathlon import find_cases
from data.formats.scans import volume_stem
from data.formats.scans.segments import SEGMENTS_SUFFIX
from engines import InferInput, UserError

LABEL_ENDINGS = ("_labels", "_label", "_seg", "_gt")
FOLDER_PAIRS = (("imagesTr", "labelsTr"), ("images", "labels"))


@dataclass(frozen=True, kw_only=True)
class PairInput(InferInput):
    files: PairFiles
    learn2reg_name: str | None


@dataclass(frozen=True, kw_only=True)
class ImageInput(InferInput):
    files: ScanFiles


def pair_inputs(folder: Path, listing: Path | None = None, alone: bool = False) -> list[PairInput]:
    """The rows of `listing`, which is the folder's `pairs.csv` unless given. `alone` keeps each out of batches."""
    listing = listing or next((path for path in sorted(folder.iterdir()) if path.name.lower() == "pairs.csv"), None)
    if listing is None:
        raise UserError(
            f"{folder} has no pairs.csv. Add one with the columns fixed and moving, or set "
            "task.inference.action=augment to make variants of the folder's images."
        )
    pairs = list_pairs(listing)
    challenge_names = Counter(_learn2reg_name(files) for files in pairs)
    seen: Counter[tuple[str, str]] = Counter()
    inputs = []
    for files in pairs:
        name, tag = _name_in(folder, files.moving.image), f"to_{volume_stem(files.fixed.image)}"
        seen[key := (name.lower(), tag.lower())] += 1
        challenge_name = _learn2reg_name(files)
        item = PairInput(
            name,
            files.moving.image,
            also_reads=_other_files(files.moving.image, files.roles),
            values={"fixed": _name_in(folder, files.fixed.image)},
            tag=tag if seen[key] == 1 else f"{seen[key]}_{tag}",
            listed_in=listing,
            alone=alone,
            files=files,
            learn2reg_name=challenge_name if challenge_names[challenge_name] == 1 else None,
        )
        inputs.append(item)
    return inputs


def image_inputs(folder: Path) -> list[ImageInput]:
    """`images/` with `labels/`, `imagesTr/` with `labelsTr/`, or a tree in which `a_labels.nii` belongs to `a.nii`."""
    images, labels = next(
        ((folder / images, folder / labels) for images, labels in FOLDER_PAIRS if (folder / images).is_dir()),
        (folder, None),
    )
    cases = {case.name: case for case in find_cases(images, labels)}
    beside = {name: name + ending for name in cases for ending in LABEL_ENDINGS if name + ending in cases}
    label_names = {name + ending for name in beside for ending in LABEL_ENDINGS}
    inputs = []
    for name, case in cases.items():
        if name not in label_names:
            label = case.label or (cases[beside[name]].images[0] if name in beside else None)
            segments = images / f"{name}{SEGMENTS_SUFFIX}"
            label = label or (segments if segments.exists() else None)
            inputs.append(image_input(folder, ScanFiles(case.images[0], label, more_channels=case.images[1:])))
    return inputs


def image_input(folder: Path, files: ScanFiles) -> ImageInput:
    others = _other_files(files.image, files.roles)
    return ImageInput(_name_in(folder, files.image), files.image, others, alone=True, files=files)


def _other_files(first: Path, roles: Mapping[str, Path]) -> dict[str, Path]:
    """`first` is the input's own path. It is listed again only where it has a second role."""
    found = with_parts(roles)
    return {role: path for role, path in found.items() if path != first or role not in ("image", "moving")}


def _name_in(folder: Path, path: Path) -> str:
    return Path(os.path.relpath(path, folder)).as_posix()


def _learn2reg_name(files: PairFiles) -> str | None:
    """For files named as the challenge names them, `Task_<case>_<modality>`; a missing modality is 0000."""
    numbers = []
    for scan in (files.fixed, files.moving):
        if not (found := re.search(r"(?<!\d)(\d{1,4})(?:_(\d{4}))?$", volume_stem(scan.image))):
            return None
        numbers += [found[1].zfill(4), found[2] or "0000"]
    return f"disp_{'_'.join(numbers)}.nii.gz"
