import unicodedata

import numpy as np
import pytest

from data.deform.landmarks import read_landmarks
from data.deform.pairs import list_pairs
from data.deform.scans import ScanFiles, ScanReader
from data.deform.texts import by_case, read_captions, read_vectors
from engines import UserError
from engines.errors import InputError
from funcs.deform.inputs import image_inputs, pair_inputs
from tests.deform.scenes import oblique_affine, save, texture

CLEAN = "fixed,moving,moving_labels\na.nii,sub/é b.nii,l.nii\na.nii,c.nii,\n"


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("sep=;\n" + CLEAN.replace(",", ";").replace("/", "\\")).encode("cp1252"),
        "My pairs,,\n,,\n" + CLEAN.replace("\n", "\r") + ",,\r",
        unicodedata.normalize("NFD", CLEAN),
        'Note, Moving Labels ,MOVING,Fixed,\n"x, y", "l.nii",sub/é b.nii ,a.nii\n\n,,c.nii,a.nii\n',
    ],
)
def test_pairs_read_the_same_however_a_spreadsheet_saves_them(tmp_path, content):
    expected = list_pairs(written(tmp_path / "clean.csv", CLEAN))
    assert [pair.moving for pair in expected] == [
        ScanFiles(tmp_path / "sub/é b.nii", tmp_path / "l.nii"),
        ScanFiles(tmp_path / "c.nii"),
    ]
    assert list_pairs(written(tmp_path / "pairs.csv", content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.nii,b.nii\n", "no header row"),
        ("fixed,moving\n", "lists no pairs"),
        ("fixed,moving\na.nii,\n", "line 2 names no moving"),
        ("fixed,moving\na,1.nii,b.nii\n", "line 2 has more cells"),
        ("fixed,moving,moving_label\na,b,c\n", "Did you mean moving_labels"),
        ("fixed,moving,fixed\na,b,c\n", "two columns named fixed"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_bad_pair_lists_name_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        list_pairs(written(tmp_path / "pairs.csv", content))


@pytest.mark.parametrize(
    "content", ["1.5,2\n-3,4\n", "1,5;2\r\n-3;4\r\n", "# mm\n1.5  2\n-3 4", "name,Y,X\np,2,1.5\nq,4,-3\n"]
)
def test_points_in_usual_forms(tmp_path, content):
    assert read_landmarks(written(tmp_path / "p.csv", content), 2).points.tolist() == [[1.5, 2], [-3, 4]]


@pytest.mark.parametrize(
    "content", ["1,2\n1,2,3\n", "1,2\nnan,1\n", "x,y\n1,\n", "1,2\n3,,4\n", "name,x,y\nTotal,1,2\n"]
)
def test_bad_points_name_their_line(tmp_path, content):
    with pytest.raises(InputError, match="line 2"):
        read_landmarks(written(tmp_path / "p.csv", content), 2)


@pytest.mark.parametrize(("units", "signs"), [("ras", [1, 1, 1]), ("lps", [-1, -1, 1])])
def test_points_in_millimetres(tmp_path, units, signs):
    affine, reader = oblique_affine(0, 3, (6, 6, 6)), ScanReader(3, point_units=units)
    world = (affine @ [1, 2, 3, 1])[:3] * signs
    points = written(tmp_path / "p.csv", ",".join(map(str, world)))
    scan = reader.read(ScanFiles(save(tmp_path / "a.nii", texture(0, (6, 6, 6)), affine), points=points))
    np.testing.assert_allclose(scan.points, [[1, 2, 3]], atol=1e-4)
    np.testing.assert_allclose(reader.in_point_units(scan.points, scan.grid), [world])


def test_unusable_scans_name_the_cause(tmp_path):
    image = save(tmp_path / "a.nii", texture(0, (8, 8)))
    for files, message in [
        (ScanFiles(save(tmp_path / "v.nii", texture(0, (8, 8, 8)))), "is 3D, but the model is 2D"),
        (ScanFiles(save(tmp_path / "z.nii", np.ones((8, 8), "f"))), "blank"),
        (ScanFiles(save(tmp_path / "t.nii", texture(0, (8, 2)))), "at least 4 voxels"),
        (ScanFiles(image, save(tmp_path / "l.nii", np.ones((8, 8), "f"), np.diag([1, 2, 1, 1]))), "does not lie on"),
        (ScanFiles(image, save(tmp_path / "far.nii", np.pad(np.ones((2, 2), "f"), (20, 0)))), "Nothing that"),
        (ScanFiles(image, mask=save(tmp_path / "m.nii", np.zeros((8, 8), "f"))), "is empty"),
        (ScanFiles(image, points=written(tmp_path / "p.csv", "-80,40")), "task.point_units"),
    ]:
        with pytest.raises(InputError, match=message):
            ScanReader(2).read(files)


def test_text_is_matched_to_cases_by_name_or_file(tmp_path):
    path = written(tmp_path / "c.csv", 'image;caption\nimagesTr\\a_0000.nii.gz;"One, two;\n three"\nb.1;Four\nc;\n')
    assert by_case(read_captions(path), ["a", "b.1", "c"], path) == {"a": "One, two; three", "b.1": "Four"}
    with pytest.raises(InputError, match=r"'b\.1', which is not a case"):
        by_case(read_captions(path), ["a"], path)


@pytest.mark.parametrize("second", [np.ones(2), np.array([1, np.nan, 1]), np.array([{}], object)])
def test_ragged_broken_or_pickled_vectors_are_refused(tmp_path, second):
    np.savez(tmp_path / "v.npz", a=np.ones(3), b=second)
    with pytest.raises(InputError, match=r"v\.npz"):
        read_vectors(tmp_path / "v.npz")


def test_pairs_that_share_a_moving_image_get_their_own_outputs(tmp_path):
    with pytest.raises(UserError, match=r"no pairs\.csv"):
        pair_inputs(tmp_path)
    rows = ["x/T_0001_0000.nii,T_0002_0001.nii", "y/T_0001_0000.nii,T_0002_0001.nii", "case_7.nii,T_0002_0001.nii"]
    written(tmp_path / "Pairs.CSV", "\n".join(["fixed,moving", *rows]))
    inputs = pair_inputs(tmp_path)
    assert len({item.key for item in inputs}) == 3
    assert [item.learn2reg_name for item in inputs] == [None, None, "disp_0007_0000_0002_0001.nii.gz"]


def test_labels_beside_images_are_not_images(tmp_path):
    for name in ("a.nii", "a_seg.nii.gz", "b_seg.nii", "c_0000.nii", "c_0001.nii"):
        (tmp_path / name).touch()
    assert [item.files for item in image_inputs(tmp_path)] == [
        ScanFiles(tmp_path / "a.nii", tmp_path / "a_seg.nii.gz"),
        ScanFiles(tmp_path / "b_seg.nii"),
        ScanFiles(tmp_path / "c_0000.nii", more_channels=(tmp_path / "c_0001.nii",)),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.fcsv", "# CoordinateSystem = 2\n1,5,6,7", "coordinate system 2"),
        ("p.fcsv", "1,5,6,7,0,0,0,1,1,1,0,a,,,2,0\n2,0,0,0,0,0,0,1,1,1,0,b,,,0,0", "'b' is not"),
        ("p.csv", "label,l,p,s,defined\nb,0,0,0,0", "'b' is not placed"),
        ("p.mrk.json", '{"markups": [{"controlPoints": [{"label": "b", "positionStatus": "missing"}]}]}', "'b' is not"),
        ("p.mrk.json", '{"markups": [{"controlPoints": [{"position": [1, NaN, 2]}]}]}', "not a Slicer markups file"),
        ("p.mrk.json", "[1]", "not a Slicer markups file"),
        ("p.mrk.json", '{"markups": []}', "holds no points"),
    ],
)
def test_bad_slicer_files_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_landmarks(written(tmp_path / name, content), 3)
