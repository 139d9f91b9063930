"""Finding the scans in a tree, and joining those that are channels of one case."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from data.formats.scans.dicom_series import Series, sort_into_series
from data.formats.scans.files import label_header, scan_files, volume_stem, volume_suffix
from engines.errors import InputError
from engines.files import walk

_CHANNEL = re.compile(r"(.+)_(\d{4})")


@dataclass(frozen=True)
class FoundScan:
    # A POSIX path below the folder that was searched. A series that has a folder to itself is named after it; any
    # other is `<its folder>/series_<its number>`.
    name: str
    stem: str  # the name without a format's ending
    path: Path  # to give to the readers
    files: tuple[Path, ...]  # all that they read
    description: str = ""  # of a series
    series_uid: str = ""


def find_scans(folder: Path, among: Iterable[Path] | None = None) -> list[FoundScan]:
    """Sorted by name. A DICOM series is one scan, and lies in one folder.

    `folder` may also be a single scan's file. `among` limits the search to these files of the folder.
    """
    if not folder.is_dir():
        stem = volume_stem(folder) if volume_suffix(folder) else folder.name
        return [FoundScan(folder.name, stem, folder, scan_files(folder))]
    found, others = [], defaultdict(list)
    for path in walk(folder) if among is None else among:
        if volume_suffix(path):
            name = path.relative_to(folder)
            found.append(
                FoundScan(name.as_posix(), name.with_name(volume_stem(path)).as_posix(), path, scan_files(path))
            )
        else:
            others[path.parent].append(path)
    for parent, paths in others.items():
        found += _named_series(sort_into_series(paths), parent, PurePosixPath(parent.relative_to(folder).as_posix()))
    return sorted(found, key=lambda scan: scan.name)


def find_dicom_labels(folder: Path) -> dict[str, list[Path]]:
    """The tree's SEG and RTSTRUCT files, under each key by which a scan may claim one.

    Those are its name without `.dcm` or `.seg.dcm`, the name of its folder, and the UID of its series of images.
    """
    found = defaultdict(list)
    for header in filter(None, map(label_header, walk(folder))):
        name = header.path.relative_to(folder)
        stem = re.sub(r"(\.seg|\.rtstruct)?\.dcm$", "", name.as_posix(), flags=re.IGNORECASE)
        for key in {stem, name.parent.as_posix(), *header.drawn_on}:
            found[key].append(header.path)
    return dict(found)


def group_channels(scans: Iterable[FoundScan], keep_apart: Container[str] = ()) -> dict[str, tuple[FoundScan, ...]]:
    """Scans by case, where `case_0000`, `case_0001` ... are the channels of `case`, in that order.

    A scan whose stem is in `keep_apart`, because it has labels of its own, is a case whatever its number.
    """
    by_stem: dict[str, FoundScan] = {}
    for scan in scans:
        if by_stem.setdefault(scan.stem, scan) != scan:
            raise InputError(f"{by_stem[scan.stem].path} and {scan.path} are both the case {scan.stem}. Remove one.")
    cases: dict[str, list[FoundScan]] = defaultdict(list)
    for stem, scan in sorted(by_stem.items()):
        numbered = None if stem in keep_apart else _CHANNEL.fullmatch(stem)
        is_channel = numbered and (f"{numbered[1]}_0000" in by_stem or numbered[1] in keep_apart)
        cases[numbered[1] if numbered and is_channel else stem].append(scan)
    return {name: tuple(channels) for name, channels in sorted(cases.items())}


def channel_number(path: Path) -> int | None:
    """3 for `case_0003.nii.gz`."""
    numbered = _CHANNEL.fullmatch(volume_stem(path))
    return int(numbered[2]) if numbered else None


def _named_series(found: Sequence[Series], folder: Path, relative: PurePosixPath) -> list[FoundScan]:
    scans, seen = [], Counter[str]()
    for series in found:
        files = tuple(header.path for header in series)
        stem = "series_" + re.sub(r"\W", "", series[0].series_number)
        seen[stem] += 1
        name = relative / (stem if seen[stem] == 1 else f"{stem}.{seen[stem]}")
        name, path = (relative if relative.parts else name, folder) if len(found) == 1 else (name, files[0])
        path = path if files[1:] else files[0]
        scans.append(FoundScan(str(name), str(name), path, files, series[0].description, series[0].series_uid))
    return scans
