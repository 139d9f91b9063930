import itertools

import nibabel
import numpy as np
import pytest
import SimpleITK

from data.formats.scans import Grid, Reorientation, read_grid, read_image, read_labels, write_volume
from engines.errors import InputError
from tests.volume.scans import load, save

OBLIQUE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, -0.1, 0.15) * [1, -2, 3], [5, -7, 11])
VALUES = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)


def test_every_reorientation_keeps_each_voxel_in_its_place():
    grid = Grid(VALUES.shape, OBLIQUE)
    for pairs in itertools.permutations(["LR", "AP", "SI"]):
        for codes in itertools.product(*pairs):
            turn = Reorientation(grid, "".join(codes))
            turned = turn.apply(VALUES)
            assert nibabel.aff2axcodes(turn.grid.affine) == codes and turned.shape == turn.grid.shape
            index = np.rint(turn.grid.indices_in(grid) @ [1, 2, 3, 1]).astype(int)[:3]
            assert turned[1, 2, 3] == VALUES[tuple(index)]
            np.testing.assert_array_equal(turn.undo(turned), VALUES)


@pytest.mark.parametrize(("qform", "sform"), [(1, 0), (0, 4), (1, 2), (0, 0)])
def test_outputs_repeat_the_forms_of_their_source(tmp_path, qform, sform):
    source = nibabel.Nifti1Image(VALUES.astype(np.int16), None)
    source.set_qform(OBLIQUE, qform)
    source.set_sform(OBLIQUE + np.eye(4, k=3), sform)
    source.header.set_slope_inter(2, 10)
    source.to_filename(tmp_path / "in.nii")
    volume = read_image(tmp_path / "in.nii")
    np.testing.assert_array_equal(volume.array[0], 2 * VALUES + 10)

    write_volume(tmp_path / "out.nii.gz", VALUES.astype(np.int64) * 3, volume.grid)
    before, after = nibabel.load(tmp_path / "in.nii"), nibabel.load(tmp_path / "out.nii.gz")
    np.testing.assert_array_equal(after.affine, before.affine)
    assert (after.header["qform_code"], after.header["sform_code"]) == (qform, sform)
    np.testing.assert_array_equal(after.get_fdata(), VALUES * 3)


def test_itk_finds_a_written_voxel_where_we_put_it(tmp_path):
    write_volume(tmp_path / "a.nii.gz", VALUES, Grid(VALUES.shape, OBLIQUE))
    image = SimpleITK.ReadImage(tmp_path / "a.nii.gz")
    lps = image.TransformIndexToPhysicalPoint((1, 2, 3))
    np.testing.assert_allclose(np.multiply(lps, [-1, -1, 1]), (OBLIQUE @ [1, 2, 3, 1])[:3], atol=1e-4)
    assert image[1, 2, 3] == VALUES[1, 2, 3]


def test_microns_become_millimetres_and_are_written_back_as_microns(tmp_path):
    source = nibabel.Nifti1Image(VALUES, np.diag([50.0, 50, 100, 1]))
    source.header.set_xyzt_units("micron")
    source.to_filename(tmp_path / "mouse.nii")
    grid = read_grid(tmp_path / "mouse.nii")
    write_volume(tmp_path / "out.nii", VALUES, grid)
    np.testing.assert_allclose(grid.spacing, [0.05, 0.05, 0.1])
    assert nibabel.load(tmp_path / "out.nii").header.get_zooms() == (50, 50, 100)


def test_mgz_frames_and_planes(tmp_path):
    nibabel.MGHImage(VALUES, OBLIQUE).to_filename(tmp_path / "a.mgz")
    assert read_grid(tmp_path / "a.mgz").matches(Grid(VALUES.shape, OBLIQUE))
    frames = np.stack([VALUES, np.where(VALUES == 3, np.nan, VALUES)], axis=-1)
    np.testing.assert_array_equal(read_image(save(tmp_path / "b.nii", frames)).array[1], VALUES * (VALUES != 3))
    for plane in (VALUES[..., 0], VALUES[..., :1]):
        flat = read_image(save(tmp_path / "c.nii", plane), ndim=None)
        write_volume(tmp_path / "d.nii", flat.array[0], flat.grid)
        assert flat.array.shape == (1, 4, 5)
        np.testing.assert_array_equal(load(tmp_path / "d.nii"), plane)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (VALUES / 2, "not label ids"),
        (VALUES - 1, "Renumber"),
        (np.stack([VALUES] * 2, -1), "2 frames"),
        (VALUES.astype(np.complex64), "complex"),
    ],
)
def test_what_cannot_be_labels_is_named(tmp_path, values, cause):
    with pytest.raises(InputError, match=rf"bad\.nii.*{cause}"):
        read_labels(save(tmp_path / "bad.nii", values))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.mgz"])
@pytest.mark.parametrize("kept", [0, 0.05, 0.8])
def test_a_cut_file_is_named(tmp_path, name, kept):
    path = tmp_path / name
    nibabel.save(nibabel.Nifti1Image(np.random.default_rng(0).random((9, 9, 9), np.float32), np.eye(4)), path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        read_image(path)


def test_a_singular_affine_and_a_huge_shape_are_refused_from_the_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(4))
    header.set_data_shape((2, 2, 2))
    header.set_sform(np.diag([1, 1, 0, 1]), 1)
    (tmp_path / "flat.nii").write_bytes(header.binaryblock + bytes(4))
    for name, cause in (("huge.nii", "Crop it"), ("flat.nii", "singular")):
        with pytest.raises(InputError, match=cause):
            read_image(tmp_path / name)
