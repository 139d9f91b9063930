"""Sorting a folder's DICOM files into series by their headers, through pydicom. Names and endings play no part."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines.errors import InputError
from engines.files import is_stray

SAME_PLACE_MM = 0.01
_SAME_DIRECTION = 1e-3
_NOT_SCANS = ("SEG", "RTDOSE")  # modalities that have placed pixels too


@dataclass(frozen=True, eq=False)
class Header:
    """Of one file, which may hold several frames. Vectors are LPS millimetres."""

    path: Path
    series_uid: str
    instance_uid: str
    series_number: str
    description: str
    acquisition: tuple[str, ...]  # tells apart the echoes, phases and repeats that share a series
    size: tuple[int, int]  # columns, rows
    steps: NDArray[np.float64]  # (2, 3): from one column to the next, and from one row to the next
    positions: NDArray[np.float64]  # (frames, 3): of the first pixel
    thickness: float
    unsupported: str  # why its pixels are no stack of slices, if they are not

    def stacks_with(self, other: "Header") -> bool:
        return self.size == other.size and np.allclose(
            self.steps, other.steps, rtol=0, atol=_SAME_DIRECTION * np.abs(self.steps).max()
        )


Series = tuple[Header, ...]


def sort_into_series(paths: Iterable[Path]) -> list[Series]:
    """Each is of one series UID, orientation and size. Files that are no placed DICOM image are left out."""
    stacks: dict[str, list[list[Header]]] = defaultdict(list)
    for header in filter(None, map(read_header, sorted(paths))):
        stack = next((stack for stack in stacks[header.series_uid] if stack[0].stacks_with(header)), None)
        if stack is None:
            stacks[header.series_uid].append([header])
        else:
            stack.append(header)
    return [series for members in stacks.values() for stack in members for series in _split_repeats(stack)]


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
    if read_header(path) is None:
        raise InputError(
            f"{path} is not NIfTI, MGZ, NRRD or MetaImage by its ending, nor a DICOM image with a position and a pixel "
            "spacing. Convert it, or check the path."
        )
    found = sort_into_series({path, *_files_in(path.parent)})
    return next(series for series in found if any(header.path == path for header in series))


def without_copies(series: Iterable[Header]) -> list[Header]:
    """Exports often hold an image twice, under two names."""
    return list({(h.instance_uid or h.path, h.positions.tobytes()): h for h in series}.values())


def read_header(path: Path) -> Header | None:
    try:
        status = path.stat()
    except OSError:  # a dead link
        return None
    return _read_header(path, status.st_size, status.st_mtime_ns) if path.is_file() else None


@lru_cache(maxsize=2**15)  # every series of a folder reads all of the folder's headers
def _read_header(path: Path, size: int, modified: int) -> Header | None:
    import pydicom

    try:
        with warnings.catch_warnings(action="ignore"):  # about values, such as dates, that are not used here
            # Old files lack the "DICM" mark, and only their ending says what they are.
            force = path.suffix.lower() in (".dcm", ".ima")
            return _header_of(pydicom.dcmread(path, stop_before_pixels=True, force=force), path)
    except MemoryError:
        raise
    except Exception:  # pydicom raises a dozen kinds for other files, and reports and screenshots lack the tags
        return None


def _header_of(tags: Any, path: Path) -> Header | None:
    if tags.get("Modality") in _NOT_SCANS:
        return None
    frames = list(tags.get("PerFrameFunctionalGroupsSequence") or [None])
    shared = (tags.get("SharedFunctionalGroupsSequence") or [None])[0]

    def per_frame(group: str, keyword: str, default: Any = None) -> NDArray[np.float64]:
        holders = [next((h.get(group)[0] for h in (f, shared) if h and h.get(group)), tags) for f in frames]
        return np.array([default if h.get(keyword) is None else h.get(keyword) for h in holders], np.float64)

    directions = per_frame("PlaneOrientationSequence", "ImageOrientationPatient").reshape(-1, 2, 3)
    # The spacing between rows comes first. Secondary captures keep it under another name.
    spacing = per_frame("PixelMeasuresSequence", "PixelSpacing", tags.get("NominalScannedPixelSpacing")).reshape(-1, 2)
    rescales = [per_frame("PixelValueTransformationSequence", key, 0) for key in ("RescaleSlope", "RescaleIntercept")]
    positions = per_frame("PlanePositionSequence", "ImagePositionPatient").reshape(-1, 3)
    faults = {
        "is a Siemens mosaic": "MOSAIC" in str(tags.get("ImageType")),
        "is in colour": tags.get("SamplesPerPixel", 1) != 1 or "PALETTE" in str(tags.get("PhotometricInterpretation")),
        "has frames without positions": int(tags.get("NumberOfFrames") or 1) != len(frames),
        "has frames in several orientations": np.ptp(directions, axis=0).max() > _SAME_DIRECTION,
        "scales each frame's values differently": np.ptp(rescales, axis=1).any(),
        "has no valid position": not np.isfinite(positions).all() or np.linalg.matrix_rank(directions[0]) < 2,
        "has no valid pixel spacing": not (spacing > 0).all(),
    }
    return Header(
        path,
        str(tags.get("SeriesInstanceUID") or tags.get("SeriesNumber")),
        str(tags.get("SOPInstanceUID") or ""),
        str(tags.get("SeriesNumber") or 0),
        str(tags.get("SeriesDescription") or ""),
        tuple(
            str(tags.get(k)) for k in ("EchoNumbers", "ImageType", "AcquisitionNumber", "TemporalPositionIdentifier")
        ),
        (int(tags.Columns), int(tags.Rows)),
        directions[0] * spacing[0, ::-1, None],
        positions,
        float(per_frame("PixelMeasuresSequence", "SliceThickness", 0)[0]),
        next((fault for fault, found in faults.items() if found), ""),
    )


def _split_repeats(stack: list[Header]) -> list[Series]:
    """A series that shows each place several times becomes one per echo, phase or repeat, where its tags say which."""
    parts: dict[tuple[str, ...], list[Header]] = defaultdict(list)
    for header in stack:
        parts[header.acquisition].append(header)
    is_split = _repeats(stack) and all(len(part) > 1 or len(part[0].positions) > 1 for part in parts.values())
    return [tuple(part) for part in parts.values()] if is_split else [tuple(stack)]


def _repeats(stack: list[Header]) -> bool:
    positions = np.concatenate([header.positions for header in without_copies(stack)])
    return len(np.unique(np.round(positions / SAME_PLACE_MM), axis=0)) < len(positions)


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not is_stray(path.name)]
