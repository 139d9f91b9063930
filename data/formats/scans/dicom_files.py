"""One DICOM file, through pydicom: what its header says of each frame, and its pixels."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.formats.scans.damage import reading
from data.formats.scans.itk import open_header, read_voxels
from engines.errors import InputError, RunFailed
from engines.files import digest

SAME_PLACE_MM = 0.01
SAME_DIRECTION = 1e-3
_PIXEL_KEYS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_PIXEL_FORMAT = ("Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "NumberOfFrames")
_PARAMETRIC_MAP = "1.2.840.10008.5.1.4.1.1.30"


@dataclass(frozen=True, eq=False)
class Header:
    """Of an image, which may hold several frames. Vectors are LPS millimetres."""

    path: Path
    patient: str
    series_uid: str
    instance_uid: str
    frame_of_reference: str
    series_number: str
    description: str
    acquisition: tuple[str, ...]  # tells apart the echoes, phases and repeats that share a series
    is_localiser: bool
    size: tuple[int, int]  # columns, rows
    steps: NDArray[np.float64]  # (2, 3): from one column to the next, and from one row to the next
    frames: NDArray[np.intp]  # those of the file that are slices
    positions: NDArray[np.float64]  # (frames, 3): of the first pixel
    thickness: float
    unsupported: str  # why its pixels are no stack of slices, if they are not

    def stacks_with(self, other: "Header") -> bool:
        return self.size == other.size and np.allclose(
            self.steps, other.steps, rtol=0, atol=SAME_DIRECTION * np.abs(self.steps).max()
        )


@dataclass(frozen=True)
class LabelHeader:
    """Of a SEG or an RTSTRUCT."""

    path: Path
    modality: str
    names: dict[int, str]  # by the number of each segment, or of each structure that has closed contours
    drawn_on: frozenset[str]  # series UIDs
    frames_of_reference: frozenset[str]


def read_header(path: Path) -> Header | LabelHeader | None:
    """None for any file but a placed DICOM image, a SEG and an RTSTRUCT."""
    try:
        status = path.stat()
    except OSError:  # a dead link
        return None
    return _read_header(path, status.st_size, status.st_mtime_ns) if path.is_file() else None


def read_tags(path: Path, pixels: bool = True) -> Any:
    import pydicom

    with parsing(path):
        # Old files lack the "DICM" mark, and only their ending says what they are.
        return pydicom.dcmread(path, stop_before_pixels=not pixels, force=path.suffix.lower() in (".dcm", ".ima"))


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    with reading(path), warnings.catch_warnings(action="ignore"):  # about values, such as dates, that are not used here
        yield


def per_frame(tags: Any, group: str, keyword: str, default: Any = None) -> NDArray[np.float64]:
    """A value for each frame: from its own functional group, else the shared one, else the file's top level."""
    shared = (tags.get("SharedFunctionalGroupsSequence") or [None])[0]
    frames = tags.get("PerFrameFunctionalGroupsSequence") or [None]
    holders = [next((h.get(group)[0] for h in (frame, shared) if h and h.get(group)), tags) for frame in frames]
    return np.array([default if h.get(keyword) is None else h.get(keyword) for h in holders], np.float64)


def stored_pixels(tags: Any, path: Path) -> NDArray[Any]:
    """(frames, rows, columns). MONOCHROME1 only says how to show them, so it changes nothing."""
    import pydicom

    with parsing(path):
        syntax = tags.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian).value
        needs_codec = syntax.is_encapsulated and syntax != pydicom.uid.RLELossless
        pixels = _decompressed(tags, path) if needs_codec else tags.pixel_array
        return pixels.reshape(int(tags.get("NumberOfFrames") or 1), tags.Rows, tags.Columns)


def read_slices(header: Header) -> NDArray[np.float32]:
    """(header.frames, rows, columns), in the modality's units, such as Hounsfield's."""
    from pydicom.pixels import apply_modality_lut

    tags = read_tags(header.path)
    stored = stored_pixels(tags, header.path)[header.frames]
    with parsing(header.path):
        if tags.get("ModalityLUTSequence"):
            return apply_modality_lut(stored, tags).astype(np.float32)
        group, prefix = "PixelValueTransformationSequence", "Rescale"
        if tags.get("SOPClassUID") == _PARAMETRIC_MAP:
            group, prefix = "RealWorldValueMappingSequence", "RealWorldValue"
        slope, intercept = (per_frame(tags, group, prefix + key, 0)[header.frames] for key in ("Slope", "Intercept"))
    values = stored.astype(np.float32)
    values *= np.where(slope == 0, 1, slope)[:, None, None]
    values += intercept[:, None, None]
    return values


def pixel_digest(header: Header) -> str:
    status = header.path.stat()
    return _pixel_digest(header.path, status.st_size, status.st_mtime_ns)


def image_header(tags: Any, path: Path) -> Header:
    directions = per_frame(tags, "PlaneOrientationSequence", "ImageOrientationPatient").reshape(-1, 2, 3)
    # The spacing between rows comes first. Secondary captures keep it under another name.
    spacing = per_frame(tags, "PixelMeasuresSequence", "PixelSpacing", tags.get("NominalScannedPixelSpacing"))
    spacing, positions = spacing.reshape(-1, 2), per_frame(tags, "PlanePositionSequence", "ImagePositionPatient")
    # A few frames that lie another way than all the rest are localisers.
    frames = np.flatnonzero(np.abs(directions - np.median(directions, axis=0)).max((1, 2)) <= SAME_DIRECTION)
    is_stack = len(frames) >= max(len(directions) - 3, 0.75 * len(directions))
    frames = frames if is_stack else np.arange(len(directions))
    positions, image_type = positions.reshape(-1, 3)[frames], str(tags.get("ImageType")).upper()
    faults = {
        "is a Siemens mosaic": "MOSAIC" in image_type,
        "is in colour": tags.get("SamplesPerPixel", 1) != 1 or "PALETTE" in str(tags.get("PhotometricInterpretation")),
        "has frames without positions": int(tags.get("NumberOfFrames") or 1) != len(directions),
        "has frames in several orientations": not is_stack,
        "has no valid position": not np.isfinite(positions).all() or np.linalg.matrix_rank(directions[frames[0]]) < 2,
        "has no valid pixel spacing": not (spacing > 0).all(),
    }
    told_by = "EchoNumbers", "ImageType", "AcquisitionNumber", "TemporalPositionIdentifier"
    return Header(
        path,
        patient=str(tags.get("PatientID") or ""),
        series_uid=str(tags.get("SeriesInstanceUID") or tags.get("SeriesNumber")),
        instance_uid=str(tags.get("SOPInstanceUID") or ""),
        frame_of_reference=str(tags.get("FrameOfReferenceUID") or ""),
        series_number=str(tags.get("SeriesNumber") or 0),
        description=str(tags.get("SeriesDescription") or ""),
        acquisition=tuple(str(tags.get(keyword)) for keyword in told_by),
        is_localiser="LOCALIZER" in image_type or "SCOUT" in image_type,
        size=(int(tags.Columns), int(tags.Rows)),
        steps=directions[frames[0]] * spacing[frames[0], ::-1, None],
        frames=frames,
        positions=positions,
        thickness=float(per_frame(tags, "PixelMeasuresSequence", "SliceThickness", 0)[frames[0]]),
        unsupported=next((fault for fault, found in faults.items() if found), ""),
    )


def structures(tags: Any) -> dict[int, tuple[str | None, list[Any]]]:
    """An RTSTRUCT's names and closed contours, by id. Points and open lines enclose nothing."""
    names = {int(roi.ROINumber): roi.get("ROIName") for roi in tags.StructureSetROISequence}
    offset = max(0, 1 - min(names, default=1))  # some planning systems count from 0
    found = {}
    for roi in tags.get("ROIContourSequence") or []:
        if closed := [one for one in roi.get("ContourSequence") or [] if "CLOSED" in one.ContourGeometricType]:
            found[int(roi.ReferencedROINumber) + offset] = names.get(int(roi.ReferencedROINumber)), closed
    return found


@lru_cache(maxsize=2**15)  # every series of a folder reads all of the folder's headers
def _read_header(path: Path, size: int, modified: int) -> Header | LabelHeader | None:
    try:
        tags = read_tags(path, pixels=False)
        with parsing(path):
            if tags.get("Modality") in ("SEG", "RTSTRUCT"):
                return _label_header(tags, path)
            return None if tags.get("Modality") == "RTDOSE" else image_header(tags, path)
    except InputError:  # other files, and reports and screenshots, which lack the tags
        return None


def _label_header(tags: Any, path: Path) -> LabelHeader:
    if tags.Modality == "SEG":
        names = {int(one.SegmentNumber): one.get("SegmentLabel") for one in tags.SegmentSequence if one.SegmentNumber}
        spaces, series = [tags], list(tags.get("ReferencedSeriesSequence") or [])
    else:
        names = {number: name for number, (name, _) in sorted(structures(tags).items())}
        spaces = list(tags.get("ReferencedFrameOfReferenceSequence") or [])
        studies = [study for space in spaces for study in space.get("RTReferencedStudySequence") or []]
        series = [one for study in studies for one in study.get("RTReferencedSeriesSequence") or []]
    return LabelHeader(
        path,
        tags.Modality,
        {number: str(name or f"label_{number}").strip() for number, name in names.items()},
        frozenset(str(uid) for one in series if (uid := one.get("SeriesInstanceUID"))),
        frozenset(str(uid) for space in spaces if (uid := space.get("FrameOfReferenceUID"))),
    )


@lru_cache(maxsize=2**15)
def _pixel_digest(path: Path, size: int, modified: int) -> str:
    tags = read_tags(path)
    scaling = f"{tags.get('RescaleSlope')} {tags.get('RescaleIntercept')}"
    return digest(scaling, *(tags.get(key) or b"" for key in _PIXEL_KEYS))


def _decompressed(tags: Any, path: Path) -> NDArray[Any]:
    """SimpleITK's GDCM has every codec, but inverts and rescales by the header. So it is given the pixels alone."""
    import pydicom

    bare = pydicom.Dataset({tags[key].tag: tags[key] for key in (*_PIXEL_FORMAT, "PixelData") if key in tags})
    bare.file_meta, bare.SOPInstanceUID = tags.file_meta, "1.2"
    bare.SOPClassUID = pydicom.uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    bare.SamplesPerPixel, bare.PhotometricInterpretation = 1, "MONOCHROME2"
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "pixels.dcm")
        try:
            bare.save_as(copy, enforce_file_format=True)
        except OSError as error:
            raise RunFailed(f"{copy} cannot be written ({error.strerror}). Make room there, or set TMPDIR.") from error
        try:
            return read_voxels(open_header(copy, "GDCMImageIO"), copy)
        except InputError as error:
            raise InputError(
                f"{path} has {tags.file_meta.TransferSyntaxUID.name} pixels that cannot be decoded. Copy it again, or "
                "export it uncompressed."
            ) from error
