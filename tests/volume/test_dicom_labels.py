"""DICOM SEG and RTSTRUCT, against highdicom's reader, matplotlib's polygons and geometry known by construction."""

from pathlib import Path

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from nibabel.affines import apply_affine

from data.formats.decathlon import find_cases
from data.formats.scans import Grid, Reorientation, read_grid, read_image, read_labels, write_segments
from data.formats.scans.dicom_labels import filled
from data.volume.resampling import copied_onto
from engines.errors import InputError
from tests.volume.dicoms import write_enhanced, write_rtstruct, write_series
from tests.volume.scans import phantom

OBLIQUE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, -0.1, 0.15) * [1, 2, 3], [5, -7, 11])
IMAGE, IDS = phantom(shape=(21, 17, 16))  # a frame's bits fill no whole number of bytes
NAMES = {0: "background", 7: "Großhirn", 300: "core", 301: "absent"}
NUMBERS = np.searchsorted([0, 7, 300], IDS)


def box(x, y, slices, affine=OBLIQUE):
    """Outlines around the pixels from x[0] up to x[1], and likewise y."""
    corners = [(x[0], y[0]), (x[1], y[0]), (x[1], y[1]), (x[0], y[1])]
    return [apply_affine(affine, [(i - 0.5, j - 0.5, k) for i, j in corners]) for k in slices]


@pytest.fixture
def scan(tmp_path):
    write_series(tmp_path / "images/a", IMAGE, OBLIQUE, uid="1.2.3", FrameOfReferenceUID="1.2.4", PatientID="P1")
    return read_grid(tmp_path / "images/a")


@pytest.mark.parametrize("is_enhanced", [False, True])
def test_highdicom_reads_a_written_seg_to_the_same_voxels_in_the_same_place(scan, tmp_path, is_enhanced):
    if is_enhanced:
        scan = read_grid(write_enhanced(tmp_path / "one", IMAGE, OBLIQUE, list(range(15, -1, -1))))
    write_segments(tmp_path / "a.seg.dcm", IDS, scan, NAMES)
    seg = highdicom.seg.segread(tmp_path / "a.seg.dcm")
    theirs = seg.get_volume(combine_segments=True)
    voxels = np.argwhere(theirs.array)
    ours = apply_affine(np.linalg.inv(OBLIQUE), theirs.map_indices_to_reference(voxels) * [-1, -1, 1])
    assert np.abs(ours - ours.round()).max() < 1e-3 and len(voxels) == np.count_nonzero(IDS)
    np.testing.assert_array_equal(theirs.array[*voxels.T], NUMBERS[*ours.round().astype(int).T])
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == ["Großhirn", "core", "absent"]
    sources = [pydicom.dcmread(path) for path in ([tmp_path / "one"] if is_enhanced else scan.series.iterdir())]
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == sources[0].SeriesInstanceUID
    if not is_enhanced:
        uids = [tags.SOPInstanceUID for tags in sorted(sources, key=lambda tags: tags.ImagePositionPatient[2])]
        np.testing.assert_array_equal(seg.get_pixels_by_source_instance(uids, combine_segments=True).T, NUMBERS)
        assert (seg.PatientID, seg.FrameOfReferenceUID) == ("P1", "1.2.4")


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_seg_with_gaps_is_laid_on_its_series_or_on_a_converted_copy(scan, tmp_path, kind):
    numbers = NUMBERS * (np.arange(16) % 4 != 1)
    write_segments(tmp_path / "a.seg.dcm", numbers, scan, {1: "shell", 2: "core"})
    sources = sorted(map(pydicom.dcmread, scan.series.iterdir()), key=lambda tags: tags.ImagePositionPatient[2])
    ours = highdicom.seg.segread(tmp_path / "a.seg.dcm")
    for tags in sources:
        tags.update({element.tag: element for element in ours if element.tag.group == 0x10} | {"SliceThickness": 1})
        tags.update(dict.fromkeys(("AccessionNumber", "StudyID", "StudyDate", "StudyTime"), ""))
        tags.StudyInstanceUID = "1.2.5"
    identity = "1.2.6", 1, "1.2.7", 1, "a", "b", "c", "d"
    syntax = pydicom.uid.RLELossless if kind == "LABELMAP" else pydicom.uid.ExplicitVRLittleEndian
    theirs = highdicom.seg.Segmentation(
        sources, numbers.T.astype("u1"), kind, ours.SegmentSequence, *identity, transfer_syntax_uid=syntax
    )
    theirs.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = 1  # as some writers do
    theirs.save_as(tmp_path / "b")

    labels = read_labels(tmp_path / "b", scan=scan)
    assert labels.names == {1: "shell", 2: "core"} and labels.grid.matches(scan)
    np.testing.assert_array_equal(labels.array, numbers)
    turn = Reorientation(scan, "ILA")
    np.testing.assert_array_equal(
        copied_onto(read_labels(tmp_path / "b", scan=turn.grid), turn.grid), turn.view(numbers)
    )


def test_a_seg_of_nothing_is_written_and_one_of_no_series_refused(scan, tmp_path):
    write_segments(tmp_path / "a.seg.dcm", 0 * IDS, scan, NAMES)
    assert not read_labels(tmp_path / "a.seg.dcm", scan=scan).array.any()
    with pytest.raises(InputError, match="refers to a DICOM series"):
        write_segments(tmp_path / "b.seg.dcm", IDS, Grid(IDS.shape, OBLIQUE), NAMES)
    with pytest.raises(InputError, match="SEG, which holds labels"):
        read_image(tmp_path / "a.seg.dcm")


def test_a_seg_of_a_real_tilted_ct_lies_on_the_bone_of_its_slices(shared_data, tmp_path):
    scan = read_image(shared_data / "clinic/ct_dicom")
    bone = scan.array[0] > 300
    write_segments(tmp_path / "a.seg.dcm", bone.astype(int), scan.grid, {1: "bone"})
    sources = [pydicom.dcmread(path) for path in sorted(scan.grid.series.iterdir())]
    frames = highdicom.seg.segread(tmp_path / "a.seg.dcm").get_pixels_by_source_instance(
        [tags.SOPInstanceUID for tags in sources]
    )
    for truth, found in ((np.stack([tags.pixel_array > 300 for tags in sources]), frames[..., 0] > 0),
                         (bone, read_labels(tmp_path / "a.seg.dcm", scan=scan.grid).array > 0)):  # fmt: skip
        assert 2 * (truth & found).sum() / (truth.sum() + found.sum()) > 0.9


def test_dcmqis_seg(shared_data):
    path = shared_data / "clinic/dicom/liver_seg.dcm"
    labels = read_labels(path)
    assert labels.names == {1: "Liver"}
    np.testing.assert_array_equal(labels.array.T, pydicom.dcmread(path).pixel_array)
    np.testing.assert_allclose(labels.grid.affine @ [0, 0, 2, 1], [235.2, 226.8, -126.69, 1])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(3, 9))
def test_a_polygon_holds_the_pixels_that_matplotlib_finds_in_it(seed, corners):
    points = np.random.default_rng(seed).uniform(-4, 16, (corners, 2))
    centres = np.indices((12, 9)).T.reshape(-1, 2)
    np.testing.assert_array_equal(filled([points], (12, 9)).ravel(), Polygon(points).contains_points(centres))


def test_contours_are_filled_with_their_holes_and_what_is_nested(scan, tmp_path):
    outlines = {
        "organ": box((4, 14), (3, 12), range(2, 9)) + box((5, 7), (4, 6), [3, 4]),
        "Body": box((1, 19), (1, 15), range(-3, 20)),
        "isocentre": [[[0, 0, 0]]],
        "tumour": box((9, 12), (7, 10), [5]),
    }
    path = write_rtstruct(tmp_path / "rs", outlines, first=0)
    expected = np.zeros(IDS.shape)
    expected[1:19, 1:15], expected[4:14, 3:12, 2:9], expected[5:7, 4:6, 3:5], expected[9:12, 7:10, 5] = 2, 1, 2, 4
    labels = read_labels(path, scan=scan)
    assert labels.names == {1: "organ", 2: "Body", 4: "tumour"}
    np.testing.assert_array_equal(labels.array, expected)
    turn = Reorientation(scan, "ILA")
    np.testing.assert_array_equal(read_labels(path, scan=turn.grid).array, turn.view(expected))
    np.testing.assert_array_equal(read_labels(path, scan=scan, wanted=["tumour"]).array, 4 * (expected == 4))


@pytest.mark.parametrize(
    ("outlines", "options", "cause"),
    [
        ({"a": box((2, 8), (2, 8), [3]), "b": box((5, 12), (2, 8), [3])}, {}, "'a' overlaps 'b'"),
        ({"a": box((2, 8), (2, 8), [3]), "b": box((2, 8), (2, 8), [3])}, {}, "'b' overlaps 'a'"),
        ({"a": box((2, 8), (2, 8), [3.5])}, {}, "do not lie on its scan's slices"),
        ({"a": box((2, 8), (2, 8), [2, 4, 6])}, {}, "one slice in 2"),
        ({"a": box((2, 8), (2, 8), [40])}, {}, "wholly outside"),
        ({"a": box((2, 8), (2, 8), [3])}, {"series_uid": "9.9", "frame_of_reference": "9.8"}, "another series"),
    ],
)
def test_contours_that_make_no_map_of_this_scan_are_refused(scan, tmp_path, outlines, options, cause):
    with pytest.raises(InputError, match=cause):
        read_labels(write_rtstruct(tmp_path / "rs", outlines, **options), scan=scan)


def test_pydicoms_rtstruct_has_the_area_of_its_rectangles():
    path = pydicom.data.get_testdata_file("rtstruct.dcm", download=False)
    grid = Grid((50, 40, 5), nibabel.affines.from_matvec(10 * np.eye(3), [-245, -195, -210]))
    labels = read_labels(Path(path), scan=grid)
    assert labels.names == {1: "patient"} and labels.array.sum((0, 1)).tolist() == [0, 1200, 1200, 1200, 0]


def test_labels_are_found_by_name_by_folder_or_by_the_series_that_they_refer_to(scan, tmp_path):
    for name in "bcd":
        write_series(tmp_path / "images" / name, IMAGE[:2, :2, :2], OBLIQUE)
    outlines = {"a": box((2, 8), (2, 8), [3])}
    paths = [tmp_path / "labels" / name for name in ("export/RS.1", "b.dcm", "c/anything")]
    for path, uid in zip(paths, ["1.2.3", None, None], strict=True):
        write_rtstruct(path, outlines, uid)
    assert [case.label for case in find_cases(tmp_path / "images", tmp_path / "labels")] == [*paths, None]
    beside = write_rtstruct(tmp_path / "images/a/RS.dcm", outlines)
    assert [case.label for case in find_cases(tmp_path / "images", tmp_path / "images")] == [beside, None, None, None]
    write_rtstruct(tmp_path / "labels/c/second", outlines)
    with pytest.raises(InputError, match="both hold labels"):
        find_cases(tmp_path / "images", tmp_path / "labels")
