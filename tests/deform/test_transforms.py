import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage

from data.deform.datasets import place_pair
from data.deform.grids import WorkingGrid, carry_field, to_world
from data.deform.pairs import PairFiles, read_pair
from data.deform.scans import ScanFiles, ScanReader
from data.deform.transforms import Transform
from data.formats.scans import Grid
from engines.errors import InputError
from funcs.deform.metrics import field_scores, jacobian, pair_scores
from funcs.deform.settings import RefineSettings
from funcs.deform.stages.refinement import refine
from tests.deform.scenes import load, oblique_affine, save, smooth_field, texture, warped_by_simpleitk


def pair_of(fixed, moving, dims, alignment="header"):
    return read_pair(PairFiles(ScanFiles(fixed), ScanFiles(moving)), ScanReader(dims), alignment)


def oblique_case(folder, dims, seed, alignment):
    shapes = (14, 19, 11)[:dims], (17, 13, 15)[:dims]
    paths = [
        save(
            folder / f"{index}.nii", texture(index, shape), oblique_affine(seed + index, dims, shape, seed % 2 == index)
        )
        for index, shape in enumerate(shapes)
    ]
    pair = pair_of(*paths, dims, alignment)
    return paths, pair, Transform(pair.fixed.grid, pair.moving.grid, pair.shift, smooth_field(seed, shapes[0], 0.8))


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize(("seed", "alignment"), [(0, "header"), (11, "grid_centre"), (20, "centre_of_mass")])
def test_simpleitk_reproduces_the_warp_and_its_inverse(tmp_path, dims, seed, alignment):
    (fixed, moving), pair, transform = oblique_case(tmp_path, dims, seed, alignment)
    transform.write_itk(field := tmp_path / "field.nii.gz")
    assert nibabel.load(field).header["intent_code"] == 1007
    assert nibabel.load(field).shape == (*(*pair.fixed.grid.shape, 1)[:3], 1, dims)
    ours = transform.warp_image(pair.moving.values)[0]
    assert 0.2 < (ours > 0).mean() < 1
    np.testing.assert_allclose(ours, warped_by_simpleitk(moving, fixed, field), atol=2e-3)
    nearest = warped_by_simpleitk(moving, fixed, field, nearest=True).astype(int)
    assert np.array_equal(transform.warp_labels(pair.moving.values[0].astype(int)), nearest)

    inverse, error = transform.inverse()
    inverse.write_itk(field)
    assert error < 1e-3
    np.testing.assert_allclose(
        inverse.warp_image(pair.fixed.values)[0], warped_by_simpleitk(fixed, moving, field), atol=2e-3
    )
    voxels = np.indices(pair.moving.grid.shape).reshape(dims, -1).T.astype(float)
    np.testing.assert_allclose(transform.points_to_moving(inverse.points_to_moving(voxels)), voxels, atol=0.01)
    np.testing.assert_allclose(transform.points_to_fixed(voxels)[0], inverse.points_to_moving(voxels), atol=0.01)


def test_learn2reg_field_warps_as_the_challenge_applies_it(tmp_path):
    _, pair, transform = oblique_case(tmp_path, 3, 0, "grid_centre")
    transform.write_learn2reg(tmp_path / "field.nii.gz")
    labels = pair.moving.values[0].astype(int)
    coordinates = np.indices(pair.fixed.grid.shape) + load(tmp_path / "field.nii.gz").transpose(3, 0, 1, 2)
    expected = ndimage.map_coordinates(labels, coordinates, order=0, mode="grid-constant")
    assert np.array_equal(transform.warp_labels(labels), expected)


def test_a_field_carried_to_another_grid_is_the_same_motion_in_the_world():
    source, target = (Grid(shape, oblique_affine(sum(shape), 3, shape)) for shape in ((30, 30, 30), (4, 5, 4)))
    slope = np.random.default_rng(0).normal(size=(3, 3)) / 10

    def in_voxels(grid):
        world = to_world(grid, np.moveaxis(np.indices(grid.shape), 0, -1)) @ slope
        return torch.tensor(world @ np.linalg.inv(grid.affine[:3, :3]).T).movedim(-1, 0).float()

    assert torch.allclose(carry_field(in_voxels(source), source, target), in_voxels(target), atol=1e-4)


@pytest.mark.parametrize("alignment", ["header", "grid_centre", "centre_of_mass"])
@pytest.mark.parametrize("spacing", [None, 0.1, 3.0])
def test_the_order_in_which_a_file_stores_its_axes_changes_nothing(tmp_path, alignment, spacing):
    paths, pair, _ = oblique_case(tmp_path, 3, 0, alignment)
    for path, order in zip(paths, ([[2, -1], [0, -1], [1, 1]], [[1, 1], [0, -1], [2, -1]]), strict=True):
        nibabel.load(path, mmap=False).as_reoriented(np.array(order)).to_filename(path)
    grid = WorkingGrid([8, 12, 10], spacing)
    assert torch.allclose(place_pair(pair_of(*paths, 3, alignment), grid), place_pair(pair, grid), atol=1e-4)


def test_alignment_finds_an_object_that_the_headers_put_far_away(tmp_path):
    fixed, moving, affine = np.zeros((20, 20), "f"), np.zeros((24, 30), "f"), np.eye(4)
    fixed[4:8, 6:10], moving[9:13, 20:24], affine[:2, 3] = 1, 50, (100, 200)
    paths = save(tmp_path / "f.nii", fixed), save(tmp_path / "m.nii", moving, affine)
    np.testing.assert_allclose(pair_of(*paths, 2, "centre_of_mass").shift, [105, 214, 0])
    np.testing.assert_allclose(pair_of(*paths, 2, "grid_centre").shift, [102, 205, 0])
    with pytest.raises(InputError, match=r"do not overlap.*task\.align"):
        pair_of(*paths, 2)


def test_jacobian_agrees_with_simpleitk_and_folds_are_counted():
    field = smooth_field(0, (12, 14, 13), 4)
    theirs = sitk.DisplacementFieldJacobianDeterminant(sitk.GetImageFromArray(field.numpy().T.astype(float), True))
    inner = sitk.GetArrayFromImage(theirs).T[2:-2, 2:-2, 2:-2]
    np.testing.assert_allclose(jacobian(field)[2:-2, 2:-2, 2:-2], inner, atol=1e-4)
    scores = field_scores(field)
    assert scores["folding"] == pytest.approx((inner <= 0).mean()) != 0
    assert scores["sdlogj"] == pytest.approx(np.log((inner + 3).clip(1e-9)).std(), rel=1e-3)


def test_scores_of_a_known_shift_ignore_labels_that_one_image_lacks(tmp_path):
    labels, affine = np.zeros((16, 16), np.uint8), np.diag([2.0, 3, 1, 1])
    labels[4:8, 4:8] = 1
    moved = np.roll(labels, 2, axis=1)
    labels[12, 12] = 7
    files = []
    for name, array, point in (("f", labels, "5,5"), ("m", moved, "5,7")):
        (tmp_path / f"{name}.csv").write_text(point)
        path = save(tmp_path / f"{name}.nii", array, affine)
        files.append(ScanFiles(path, path, tmp_path / f"{name}.csv"))
    pair = read_pair(PairFiles(*files), ScanReader(2), "header")
    for shift, expected in ((0, [0.5, 2, 6]), (2, [1, 0, 0]), (40, [0, 16 * 2**0.5, 114])):
        field = torch.tensor([0.0, shift]).view(2, 1, 1).expand(2, 16, 16)
        scores = pair_scores(pair, Transform(pair.fixed.grid, pair.moving.grid, pair.shift, field))
        assert [scores["dice"], scores["hd95"], scores["landmark_error"]] == pytest.approx(expected)


@pytest.mark.parametrize(("shape", "max_voxels"), [((40, 48), 10**6), ((40, 48), 1000), ((20, 24, 18), 10**6)])
def test_refinement_recovers_a_known_field_on_a_mirrored_oblique_grid(tmp_path, shape, max_voxels):
    truth, moving = smooth_field(3, shape, 1.0), texture(0, shape)
    fixed = ndimage.map_coordinates(moving, np.indices(shape) + truth.numpy(), order=3, mode="nearest")
    affine = oblique_affine(1, len(shape), shape, mirrored=True)
    pair = pair_of(save(tmp_path / "f.nii", fixed, affine), save(tmp_path / "m.nii", moving, affine), len(shape))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        found = refine(pair, truth / 4, RefineSettings(steps=40, max_voxels=max_voxels), torch.device("cpu"))
    inner = (..., *[slice(3, -3)] * len(shape))
    assert (found - truth)[inner].norm(dim=0).mean() < 0.25 * truth[inner].norm(dim=0).mean()
    assert jacobian(found).min() > 0
