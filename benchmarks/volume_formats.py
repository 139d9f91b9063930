"""One scan as NIfTI, NRRD, MetaImage and DICOM: are the labels the same, as SimpleITK reads them?

    python -m benchmarks.volume_formats RUN_DIR SCAN [SCAN ...]

SimpleITK writes all four, with 16-bit voxels, which DICOM needs. The slices have shuffled names and no endings.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK
from pydicom.uid import generate_uid

from engines import Engine


def write_dicom(image, folder):
    folder.mkdir()
    writer, series = SimpleITK.ImageFileWriter(), generate_uid()
    writer.SetImageIO("GDCMImageIO")
    writer.KeepOriginalImageUIDOn()
    orientation = np.reshape(image.GetDirection(), (3, 3)).T[:2].ravel()
    for index, number in enumerate(np.random.default_rng(0).permutation(image.GetDepth())):
        plane, position = image[:, :, index], image.TransformIndexToPhysicalPoint((0, 0, index))
        plane.SetMetaData("0008|0060", "MR")
        plane.SetMetaData("0020|000e", series)
        for tag, values in (("0020|0032", position), ("0020|0037", orientation)):
            plane.SetMetaData(tag, "\\".join(f"{value:.6f}" for value in values))
        writer.SetFileName(str(folder / f"IM{number}"))
        writer.Execute(plane)


def corners(image):
    ends = np.array(list(np.ndindex(2, 2, 2))) * (np.array(image.GetSize()) - 1)
    return np.array([image.TransformIndexToPhysicalPoint(index) for index in ends.tolist()])


def upright_voxels(image):
    """A DICOM series is always right-handed, so a left-handed scan comes back with its slices reversed."""
    return SimpleITK.GetArrayFromImage(SimpleITK.DICOMOrient(image, "LPS"))


def compare(run_dir, scan, folder):
    source = SimpleITK.ReadImage(scan, SimpleITK.sitkFloat32)
    values = SimpleITK.GetArrayFromImage(source)
    image = SimpleITK.GetImageFromArray(np.rint(values * min(1, 32_000 / np.abs(values).max())).astype(np.int16))
    image.CopyInformation(source)
    scans, out = folder / "scans", folder / "out"
    scans.mkdir()
    for ending in ("nii.gz", "nrrd", "mha"):
        SimpleITK.WriteImage(image, scans / f"scan.{ending}")
    write_dicom(image, scans / "dicom")
    lines = Engine(None, "infer", run_dir=run_dir, input_dir=scans, output_dir=out).infer()
    expected = upright_voxels(SimpleITK.ReadImage(out / "scan.nii.gz.labels.nii.gz"))
    print(f"{scan}: {np.count_nonzero(expected):,} of {expected.size:,} voxels are labelled")
    for line in lines:
        path, labels = scans / line["input"], SimpleITK.ReadImage(out / line["outputs"]["labels"])
        files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
        different = np.count_nonzero(upright_voxels(labels) != expected)
        distance = np.linalg.norm(corners(labels) - corners(SimpleITK.ReadImage(files)), axis=1).max()
        print(f"  {path.name}: {different} labels differ, and their corners lie within {distance:.1e} mm of the scan's")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("scans", type=Path, nargs="+")
    arguments = parser.parse_args()
    for scan in arguments.scans:
        with tempfile.TemporaryDirectory() as folder:
            compare(arguments.run_dir, scan, Path(folder))


if __name__ == "__main__":
    main()
