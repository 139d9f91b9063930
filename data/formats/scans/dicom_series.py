"""Sorting a folder's DICOM files into series by their headers. Names and endings play no part."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from data.formats.scans.dicom_files import SAME_PLACE_MM, Header, LabelHeader, pixel_digest, read_header
from engines.errors import InputError
from engines.files import is_stray

Series = tuple[Header, ...]


def sort_into_series(paths: Iterable[Path]) -> list[Series]:
    """Each is of one series UID, orientation and size.

    Files that are no placed DICOM image are left out, and so are localisers, unless there is nothing else.
    """
    headers = [header for header in map(read_header, sorted(paths)) if isinstance(header, Header)]
    stacks: dict[str, list[list[Header]]] = defaultdict(list)
    for header in [header for header in headers if not header.is_localiser] or headers:
        stack = next((stack for stack in stacks[header.series_uid] if stack[0].stacks_with(header)), None)
        if stack is None:
            stacks[header.series_uid].append([header])
        else:
            stack.append(header)
    kept = [stack for members in stacks.values() for stack in _without_reference_images(members)]
    return [series for stack in kept for series in _split_repeats(stack)]


def series_at(path: Path) -> Series:
    """The series that the file `path` belongs to, or the only one in the folder `path`."""
    if path.is_dir():
        found = sort_into_series(_files_in(path))
        if len(found) == 1:
            return found[0]
        if not found:
            raise InputError(f"{path} is a folder without DICOM images. Name a scan, or the folder of its slices.")
        listed = "; ".join(
            f"series {one[0].series_number} {one[0].description!r}, {len(one)} files such as {one[0].path.name}"
            for one in found[:8]
        )
        raise InputError(f"{path} holds {len(found)} DICOM series ({listed}). Name one file of the series you want.")
    header = read_header(path)
    if isinstance(header, LabelHeader):
        raise InputError(
            f"{path} is a DICOM {header.modality}, which holds labels. Name the scan that it was drawn on."
        )
    if header is None:
        raise InputError(
            f"{path} is not NIfTI, MGZ, NRRD or MetaImage by its ending, nor a DICOM image with a position and a pixel "
            "spacing. Convert it, or check the path."
        )
    found = sort_into_series({path, *_files_in(path.parent)})
    own = [series for series in found if any(member.path == path for member in series)]
    return next(iter(own or [series for series in found if series[0].series_uid == header.series_uid]), (header,))


def without_copies(series: Iterable[Header]) -> list[Header]:
    """Exports often hold an image twice: under two names, or with the same pixels under a new UID."""
    by_place: dict[bytes, dict[str | Path, Header]] = defaultdict(dict)
    for header in series:
        place = np.rint(header.positions / SAME_PLACE_MM).astype(np.int64).tobytes()
        by_place[place][header.instance_uid or header.path] = header
    kept: list[Header] = []
    for rivals in by_place.values():
        kept += ({pixel_digest(header): header for header in rivals.values()} if len(rivals) > 1 else rivals).values()
    return kept


def _without_reference_images(stacks: list[list[Header]]) -> list[list[Header]]:
    """Of one series UID. A lone image that lies across a stack shows where that was cut, whatever its tags call it."""
    counts = [sum(len(header.frames) for header in stack) for stack in stacks]
    return [stack for stack, count in zip(stacks, counts, strict=True) if count > 1 or max(counts) < 3]


def _split_repeats(stack: list[Header]) -> list[Series]:
    """A series that shows each place several times becomes one per echo, phase or repeat, where its tags say which."""
    parts: dict[tuple[str, ...], list[Header]] = defaultdict(list)
    for header in stack:
        parts[header.acquisition].append(header)
    can_split = len(parts) > 1 and all(len(part) > 1 or len(part[0].positions) > 1 for part in parts.values())
    return [tuple(part) for part in parts.values()] if can_split and _repeats(stack) else [tuple(stack)]


def _repeats(stack: list[Header]) -> bool:
    positions = np.concatenate([header.positions for header in without_copies(stack)])
    return len(np.unique(np.round(positions / SAME_PLACE_MM), axis=0)) < len(positions)


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not is_stray(path.name)]
