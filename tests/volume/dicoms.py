"""Writing DICOM series as scanners and archives do."""

import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import (
    CTImageStorage,
    EnhancedCTImageStorage,
    ExplicitVRLittleEndian,
    RTStructureSetStorage,
    generate_uid,
)

RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
INTERCEPT = -1024


def write_series(folder, values, affine, number=1, levels=None, uid=None, **tags):
    """Whole-numbered (X, Y, Z) values, a file per slice, without endings and in no order. Returns them by slice."""
    folder.mkdir(parents=True, exist_ok=True)
    uid, lps = uid or generate_uid(), RAS_TO_LPS @ affine
    paths = []
    for index, level in enumerate(range(values.shape[2]) if levels is None else levels):
        image = _image(values[..., index : index + 1], CTImageStorage, uid, number)
        _place(image, image, image, lps, level)
        image.RescaleSlope, image.RescaleIntercept, image.InstanceNumber = 1, INTERCEPT, (index * 7) % 5
        image.update(tags)
        paths.append(folder / f"IM{image.SOPInstanceUID[-12:]}")
        pydicom.dcmwrite(paths[-1], image, enforce_file_format=True)
    return paths


def write_enhanced(path, values, affine, order):
    """One file, whose frames are the slices in `order`."""
    image = _image(values[..., order], EnhancedCTImageStorage, generate_uid(), 1)
    shared, rescale = Dataset(), Dataset()
    rescale.RescaleSlope, rescale.RescaleIntercept, rescale.RescaleType = 1, INTERCEPT, "HU"
    shared.PlaneOrientationSequence, shared.PixelMeasuresSequence = [Dataset()], [Dataset()]
    shared.PixelValueTransformationSequence = [rescale]
    image.NumberOfFrames, image.SharedFunctionalGroupsSequence = len(order), [shared]
    image.PerFrameFunctionalGroupsSequence = [Dataset() for _ in order]
    for frame, level in zip(image.PerFrameFunctionalGroupsSequence, order, strict=True):
        frame.PlanePositionSequence = [Dataset()]
        holders = frame.PlanePositionSequence, shared.PlaneOrientationSequence, shared.PixelMeasuresSequence
        _place(*(holder[0] for holder in holders), RAS_TO_LPS @ affine, level)
    pydicom.dcmwrite(path, image, enforce_file_format=True)
    return path


def write_rtstruct(path, outlines, series_uid=None, frame_of_reference=None, first=1):
    """`outlines` are, by name, lists of (N, 3) RAS points."""
    tags = _image(np.zeros((1, 1, 1)), RTStructureSetStorage, generate_uid(), 9)
    del tags.PixelData, tags.Rows, tags.Columns
    tags.Modality, numbered = "RTSTRUCT", list(enumerate(outlines.items(), first))
    tags.StructureSetROISequence = [_item(ROINumber=number, ROIName=name) for number, (name, _) in numbered]
    tags.ROIContourSequence = [
        _item(ReferencedROINumber=number, ContourSequence=[_contour(points) for points in contours])
        for number, (_, contours) in numbered
    ]
    study = _item(RTReferencedSeriesSequence=[_item(SeriesInstanceUID=series_uid)])
    space = _item(FrameOfReferenceUID=frame_of_reference, RTReferencedStudySequence=[study])
    tags.ReferencedFrameOfReferenceSequence = [space]
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, tags, enforce_file_format=True)
    return path


def _contour(points):
    kind = "CLOSED_PLANAR" if len(points) > 1 else "POINT"
    return _item(ContourGeometricType=kind, ContourData=(np.multiply(points, [-1, -1, 1])).round(4).ravel().tolist())


def _item(**values):
    item = Dataset()
    item.update(values)
    return item


def _image(values, kind, uid, number):
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    image.SOPClassUID, image.SOPInstanceUID, image.SeriesInstanceUID = kind, generate_uid(), uid
    image.Modality, image.SeriesNumber, image.PhotometricInterpretation = "CT", number, "MONOCHROME2"
    image.Columns, image.Rows = values.shape[:2]
    image.SamplesPerPixel, image.PixelRepresentation = 1, 0
    image.BitsAllocated, image.BitsStored, image.HighBit = 16, 16, 15
    image.PixelData = np.rint(values.T - INTERCEPT).astype("<u2").tobytes()
    return image


def _place(position, orientation, measures, lps, level):
    spacing = np.linalg.norm(lps[:3, :2], axis=0)
    position.ImagePositionPatient = (lps @ [0, 0, level, 1])[:3].round(6).tolist()
    orientation.ImageOrientationPatient = (lps[:3, :2] / spacing).T.ravel().round(8).tolist()
    measures.PixelSpacing = spacing[::-1].round(8).tolist()
