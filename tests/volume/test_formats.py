"""NRRD, MetaImage, Slicer's segmentations and DICOM, against SimpleITK and against geometry known by construction."""

import shutil

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK

from data.formats.scans import (
    Grid,
    find_scans,
    group_channels,
    itk_grid,
    read_grid,
    read_image,
    read_labels,
    write_segments,
    write_volume,
)
from engines.errors import InputError
from tests.volume.dicoms import write_enhanced, write_series
from tests.volume.scans import save

OBLIQUE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, -0.1, 0.15) * [1, 2, 3], [5, -7, 11])
VALUES = np.random.default_rng(0).integers(-1000, 1000, (6, 7, 8)).astype(np.float32)
GRID = Grid(VALUES.shape, OBLIQUE)


@pytest.fixture
def clinic(shared_data):
    return shared_data / "clinic"


def assert_same_as_itk(volume, image):
    np.testing.assert_array_equal(volume.array.squeeze(), SimpleITK.GetArrayFromImage(image).T)
    lps = image.TransformIndexToPhysicalPoint((1, 2, 3))
    np.testing.assert_allclose(np.multiply(lps, [-1, -1, 1]), (volume.grid.affine @ [1, 2, 3, 1])[:3], atol=1e-3)


def world(grid):
    return nibabel.affines.apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))


@pytest.mark.parametrize(("ending", "output"), [("nrrd", "nrrd"), ("nhdr", "nrrd"), ("mha", "mha"), ("mhd", "mha")])
def test_itk_formats_are_read_and_written_in_place(tmp_path, ending, output):
    SimpleITK.WriteImage(SimpleITK.ReadImage(save(tmp_path / "a.nii", VALUES, OBLIQUE)), tmp_path / f"b.{ending}")
    volume = read_image(tmp_path / f"b.{ending}")
    assert volume.grid.matches(GRID) and volume.grid.suffix == f".{output}"
    np.testing.assert_array_equal(volume.array[0], VALUES)
    assert len(find_scans(tmp_path)[1].files) == (1 if ending == output else 2)

    write_volume(tmp_path / f"c.{output}", VALUES, volume.grid)
    assert_same_as_itk(volume, SimpleITK.ReadImage(tmp_path / f"c.{output}"))
    for array, grid in ((np.stack([VALUES, -VALUES]), GRID), (VALUES[:2], Grid(VALUES.shape[1:], OBLIQUE))):
        write_volume(tmp_path / f"d.{output}", array, grid)
        again = read_image(tmp_path / f"d.{output}", None)
        assert again.grid.matches(grid) and np.array_equal(again.array, array)


@pytest.mark.parametrize("ending", ["nrrd", "mha"])
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kept", [0, 0.05, 0.8])
def test_a_cut_file_is_named(tmp_path, ending, compressed, kept):
    path = tmp_path / f"a.{ending}"
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(np.random.default_rng(0).random((9, 9, 9))), path, compressed)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=path.name):
        read_image(path)


def test_a_header_reads_no_file_outside_its_folder(tmp_path):
    write_volume(tmp_path / "a.mhd", VALUES, GRID)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/b.mha").write_text((tmp_path / "a.mhd").read_text().replace("a.zraw", "../a.zraw"))
    with pytest.raises(InputError, match="not one file beside it"):
        read_image(tmp_path / "sub/b.mha")


def test_itk_grid_follows_the_qform_that_itk_prefers(tmp_path):
    image = nibabel.Nifti1Image(VALUES, None)
    image.set_qform(OBLIQUE, 1)
    image.set_sform(np.eye(4), 2)
    image.to_filename(tmp_path / "a.nii")
    assert itk_grid(tmp_path / "a.nii").matches(GRID) and not read_grid(tmp_path / "a.nii").matches(GRID)


def test_segments_keep_their_names_and_ids(tmp_path):
    ids = np.take([0, 3, 300], VALUES.astype(int) % 3)
    write_segments(tmp_path / "a.seg.nrrd", ids, GRID, {0: "background", 3: "Großhirn\nlinks", 300: "core"})
    again = read_labels(tmp_path / "a.seg.nrrd")
    assert again.names == {3: "Großhirn links", 300: "core"} and np.array_equal(again.array, ids)
    assert_same_as_itk(again, image := SimpleITK.ReadImage(tmp_path / "a.seg.nrrd"))
    assert image.GetMetaData("Segment0_Color") != image.GetMetaData("Segment1_Color")


def test_layers_that_do_not_overlap_are_merged(tmp_path):
    image = SimpleITK.GetImageFromArray(np.stack([VALUES > 500, VALUES < 0]).astype(np.uint8).T, isVector=True)
    image["Segment0_Name"], image["Segment1_Name"] = "bright", "dark"
    SimpleITK.WriteImage(image, tmp_path / "a.seg.nrrd")
    labels = read_labels(tmp_path / "a.seg.nrrd")
    assert labels.names == {1: "bright", 2: "dark"}
    np.testing.assert_array_equal(labels.array, (VALUES > 500) + 2 * (VALUES < 0))


def test_slicers_own_files(clinic):
    labels = read_labels(clinic / "slicer/Segmentation.seg.nrrd")
    assert labels.names[1] == "ribs" and labels.grid.matches(read_grid(clinic / "slicer/CTChest4.nrrd"))
    assert_same_as_itk(labels, SimpleITK.ReadImage(clinic / "slicer/Segmentation.seg.nrrd"))
    with pytest.raises(InputError, match="'overlapping sphere' overlaps"):
        read_labels(clinic / "slicer/SegmentationOverlapping.seg.nrrd")


def test_a_series_is_read_as_simpleitk_reads_it(tmp_path):
    paths = write_series(tmp_path / "ct", VALUES, OBLIQUE)
    theirs = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(tmp_path / "ct"))
    shutil.copy(paths[2], tmp_path / "ct/copy")
    (tmp_path / "ct/README").write_text("Exported")
    for path in (
        tmp_path / "ct",
        paths[3],
        write_enhanced(tmp_path / "one", VALUES, OBLIQUE, [3, 1, 0, 2, 7, 6, 5, 4]),
    ):
        volume = read_image(path)
        assert_same_as_itk(volume, theirs)
        assert volume.grid.matches(GRID) and not volume.grid.notes and np.array_equal(volume.array[0], VALUES)


def test_series_and_echoes_that_share_a_folder_are_told_apart(tmp_path):
    write_series(tmp_path / "alone", VALUES, OBLIQUE)
    write_series(tmp_path / "study", VALUES + 1, OBLIQUE, number=4)
    for echo in (2, 3):
        write_series(tmp_path / "study", VALUES + echo, OBLIQUE, number=5, uid="1.2.3", EchoNumbers=echo)
    found = find_scans(tmp_path)
    assert [scan.name for scan in found] == ["alone", "study/series_4", "study/series_5", "study/series_5.2"]
    assert sorted(np.unique(read_image(scan.path).array - VALUES).item() for scan in found) == [0, 1, 2, 3]
    assert {len(scan.files) for scan in found} == {8}
    with pytest.raises(InputError, match="3 DICOM series"):
        read_image(tmp_path / "study")


@pytest.mark.parametrize(("tilt", "levels"), [(0.4, range(8)), (0, [0, 1, 2, 3, 5, 7, 9]), (-0.3, [0, 1, 3, 4, 5, 6])])
def test_tilt_and_uneven_spacing_leave_every_value_in_its_place(tmp_path, tilt, levels):
    sheared = OBLIQUE @ [[1, 0, 0, 0], [0, 1, 1.5 * tilt, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    ramp = np.array([20, -15, 30])  # linear in the world, so interpolation is exact
    values = (world(Grid((12, 20, 10), sheared)) @ ramp)[..., list(levels)]
    write_series(tmp_path, values, sheared, levels=levels)
    volume = read_image(tmp_path)
    axes = volume.grid.affine[:3, :3] / volume.grid.spacing
    np.testing.assert_allclose(axes.T @ axes, np.eye(3), atol=1e-6)
    rows = nibabel.affines.apply_affine(np.linalg.inv(sheared), world(volume.grid))[..., 1]
    inside = (rows > 1) & (rows < 18)
    assert inside.mean() > 0.6 and ("gantry tilt" in str(volume.grid.notes)) == bool(tilt)
    np.testing.assert_allclose(volume.array[0][inside], (world(volume.grid) @ ramp)[inside], atol=0.51)


def test_a_real_tilted_ct_keeps_its_slices_in_place(clinic):
    volume = read_image(clinic / "ct_dicom")
    assert "uneven" in volume.grid.notes[0] and "18.5°" in volume.grid.notes[1]
    for name in ("09.dcm", "18.dcm"):
        image = SimpleITK.ReadImage(clinic / "ct_dicom" / name)
        pixels = [(x, y, 0) for x in range(100, 400, 10) for y in range(100, 400, 10)]
        ras = np.array([image.TransformIndexToPhysicalPoint(pixel) for pixel in pixels]) * [-1, -1, 1]
        indices = np.rint(nibabel.affines.apply_affine(np.linalg.inv(volume.grid.affine), ras)).astype(int)
        assert np.corrcoef(volume.array[0][*indices.T], [image[pixel] for pixel in pixels])[0, 1] > 0.99


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"levels": [0, 1, 2, 6, 7, 8]}, "lacks slices"),
        ({"levels": [0, 1, 2, 0, 1, 2]}, "6 images at only 3 positions"),
        ({"levels": [0, 1, 2, 3, 3, 4]}, r"different images at one position, in IM\S+ and IM"),
        ({"ImageType": ["ORIGINAL", "MOSAIC"]}, "mosaic"),
        ({"ImagePositionPatient": None}, "without DICOM images"),
    ],
)
def test_what_is_no_stack_of_slices_is_named(tmp_path, options, cause):
    write_series(tmp_path, VALUES, OBLIQUE, **options)
    with pytest.raises(InputError, match=cause):
        read_image(tmp_path)


def test_a_compressed_slice_is_read_and_a_cut_one_named(tmp_path):
    values = np.tile(VALUES, (8, 8, 1))
    paths = write_series(tmp_path, values, OBLIQUE)
    image = pydicom.dcmread(paths[1])
    image.compress(pydicom.uid.RLELossless)
    image.save_as(paths[1])
    np.testing.assert_array_equal(read_image(tmp_path).array[0], values)
    paths[4].write_bytes(paths[4].read_bytes()[:-20])
    with pytest.raises(InputError, match=paths[4].name):
        read_image(tmp_path)


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("kind", ["MONOCHROME1", "MONOCHROME2"])
def test_values_are_in_the_modalitys_units_however_they_are_shown(tmp_path, kind, is_compressed):
    for index, path in enumerate(write_series(tmp_path, VALUES, OBLIQUE, PhotometricInterpretation=kind)):
        image = pydicom.dcmread(path)
        image.RescaleSlope, image.RescaleIntercept = f"{(index + 1) * 1e-8:.1e}", 0
        if is_compressed:
            image.compress(pydicom.uid.RLELossless)
        image.save_as(path)
    np.testing.assert_allclose(read_image(tmp_path).array[0], (VALUES + 1024) * np.arange(1, 9) * 1e-8, rtol=1e-6)


@pytest.mark.parametrize("name", ["MR_small_jp2klossless", "MR_small_jpeg_ls_lossless", "MR_small_bigendian"])
def test_each_encoding_gives_the_same_values(tmp_path, name):
    plain, other = (pydicom.data.get_testdata_file(f"{stem}.dcm", download=False) for stem in ("MR_small", name))
    shutil.copy(other, tmp_path)
    np.testing.assert_array_equal(read_image(tmp_path).array[0, ..., 0].T, pydicom.dcmread(plain).pixel_array)


@pytest.mark.parametrize("image_type", [["ORIGINAL", "PRIMARY", "LOCALIZER"], ["DERIVED", "SECONDARY"]])
def test_a_localiser_and_a_slice_stored_twice_change_nothing(tmp_path, image_type):
    paths = write_series(tmp_path / "ct", VALUES, OBLIQUE, uid="1.2.3")
    (scout,) = write_series(tmp_path / "ct", VALUES, np.eye(4), levels=[0], uid="1.2.3", ImageType=image_type)
    write_series(tmp_path / "ct", VALUES, np.eye(4), levels=[0, 1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    again = pydicom.dcmread(paths[3])
    again.SOPInstanceUID = pydicom.uid.generate_uid()
    again.save_as(tmp_path / "ct/again")
    assert [scan.name for scan in find_scans(tmp_path)] == ["ct"]
    for path in (tmp_path / "ct", scout, tmp_path / "ct/again"):
        volume = read_image(path)
        assert volume.grid.matches(GRID) and np.array_equal(volume.array[0], VALUES)


def test_an_enhanced_file_scales_each_frame_and_may_hold_two_volumes(clinic):
    path = clinic / "dicom/philips_fieldmap/IM_0027_fMAP.dcm"
    magnitude, field_map = pydicom.dcmread(path).pixel_array.reshape(2, 32, 64, 64)
    expected = [magnitude.T * 1.27985347985347, field_map.T * 0.24420024420024 - 500]
    volume = read_image(path)
    np.testing.assert_allclose(volume.array, expected, atol=1e-3)
    np.testing.assert_allclose(volume.grid.affine[:3, 3], [127.243, 119.777, -38.355], atol=1e-3)
    assert volume.grid.spacing[2] == pytest.approx(4)


def test_float_pixels(clinic):
    path = clinic / "dicom/parametric_map_float.dcm"
    np.testing.assert_array_equal(read_image(path, None).array[0].T, pydicom.dcmread(path).pixel_array)


def test_channels_are_grouped_across_formats(tmp_path):
    for name in ("a_0001.nrrd", "a_0000.nii.gz", "b_0003.mha", "c_0000.nii", "c_0001.nii"):
        (tmp_path / name).touch()
    cases = group_channels(find_scans(tmp_path), keep_apart={"c_0000", "c_0001"})
    assert list(cases) == ["a", "b_0003", "c_0000", "c_0001"]
    assert [scan.name for scan in cases["a"]] == ["a_0000.nii.gz", "a_0001.nrrd"]
