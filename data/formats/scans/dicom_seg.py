"""Writing labels as a DICOM SEG that refers to its series, through highdicom."""

import warnings
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.formats.scans.dicom import DicomSeries
from data.formats.scans.dicom_files import read_tags
from data.formats.scans.grid import Grid
from data.formats.scans.segments import segment_colour
from engines.errors import InputError

# A SEG repeats these, and anonymisers remove them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)


def write_seg(path: Path, ids: NDArray[Any], grid: Grid, names: Mapping[int, str]) -> None:
    """A binary one, whose frames are the series' own slices. The format numbers segments from 1, so by rising id."""
    import highdicom

    if grid.series is None:
        raise InputError(f"{path.name} cannot be written: a DICOM SEG refers to a DICOM series, and this scan is none.")
    series = DicomSeries(grid.series, 3)
    slices = series.labels_on_slices(ids)
    present = {label for plane in slices for label in np.unique(plane).tolist()} - {0}
    # With nothing labelled, every frame of every segment would be stored.
    labels = sorted({*names, *present} - {0})[: None if present else 1] or [1]
    numbers = np.zeros(slices.shape, np.min_scalar_type(len(labels)))
    for plane, source in zip(numbers, slices, strict=True):
        plane[...] = np.searchsorted([0, *labels], source)
    version = metadata.version("stepkeel")
    with warnings.catch_warnings(action="ignore"):  # about the form of the patient's name and dates, which are copied
        sources = _sources(series)
        is_enhanced = "PerFrameFunctionalGroupsSequence" in sources[0]
        segmentation = highdicom.seg.Segmentation(
            source_images=sources[:1] if is_enhanced else sources,
            further_source_images=sources[1:] if is_enhanced else None,
            pixel_array=numbers,
            plane_positions=[highdicom.PlanePositionSequence("PATIENT", place) for place in series.positions.tolist()],
            segmentation_type="BINARY",
            segment_descriptions=[
                _description(number, label, names.get(label, f"label_{label}"), version)
                for number, label in enumerate(labels, 1)
            ],
            series_instance_uid=highdicom.UID(),
            series_number=1000 + int(sources[0].get("SeriesNumber") or 0) % 1000,
            series_description="Stepkeel segmentation",
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer="Stepkeel",
            manufacturer_model_name="Stepkeel",
            software_versions=version,
            device_serial_number="none",
            content_label="SEGMENTATION",
            specific_character_set="ISO_IR 192",
        )
        segmentation.save_as(path, enforce_file_format=True)


def _sources(series: DicomSeries) -> list[Any]:
    """The series' headers, with what highdicom needs of them filled in and made to agree, as the reader found it."""
    from highdicom import UID, PixelMeasuresSequence, PlaneOrientationSequence

    sources, first = [read_tags(header.path, pixels=False) for header in series.headers], series.headers[0]
    uids = {
        key: sources[0].get(key) or UID() for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    }
    spacing, step = np.linalg.norm(first.steps, axis=1), float(series.grid.spacing[2])
    orientation = PlaneOrientationSequence("PATIENT", (first.steps / spacing[:, None]).ravel().round(9).tolist())
    measures = PixelMeasuresSequence(spacing[::-1].round(7).tolist(), first.thickness or step, round(step, 6))
    for tags in sources:
        tags.decode()
        tags.update(dict.fromkeys(set(_MAY_BE_EMPTY) - set(tags.dir()), "") | uids)
        if shared := tags.get("SharedFunctionalGroupsSequence"):
            shared[0].PlaneOrientationSequence, shared[0].PixelMeasuresSequence = orientation, measures
        else:
            tags.update(orientation[0])
            tags.update(measures[0])
    return sources


def _description(number: int, label: int, name: str, version: str) -> Any:
    import highdicom
    from highdicom.sr import CodedConcept

    tissue, method = CodedConcept("85756007", "SCT", "Tissue"), CodedConcept("1", "99STEPKEEL", "Stepkeel")
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=" ".join(name.replace("\\", "/").split())[:64] or f"label_{label}",
        segmented_property_category=tissue,
        segmented_property_type=tissue,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence("Stepkeel", method, version),
        display_color=highdicom.color.CIELabColor.from_rgb(*(255 * part for part in segment_colour(label))),
    )
