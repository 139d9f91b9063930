from dataclasses import replace

import nibabel
import numpy as np
import pytest
import torch
from scipy import ndimage

from data.formats.dataset_json import Description
from data.formats.decathlon import Case
from data.formats.scans import Grid, Reorientation, Volume, read_grid
from data.volume.case_summary import CaseSummary
from data.volume.cases import LabelRules
from data.volume.fingerprint import Fingerprint, PlanSettings, fit_patch
from data.volume.intensity import Normalisation, Standardisation, otsu_threshold, remove_shading
from data.volume.plan import Plan, axes_after, place
from engines import UserError
from engines.errors import InputError
from funcs.volume.planning import plan_for
from funcs.volume.settings import ModelSettings, VolumeSettings
from models.volume.architecture import parse_architecture
from tests.volume.scans import labels_on, phantom, save

PLAN = Plan([Normalisation("max")], [2.0] * 3, [8] * 3, "sliding_window", [24] * 3, [0, 1], ["background", "a"], [])


def write_case(folder, name, image, labels, affine=None):
    return Case(name, (save(folder / f"{name}.nii", image, affine),), save(folder / f"{name}_ids.nii", labels, affine))


def derive_plan(settings, cases, channel_names, class_names):
    data = Fingerprint.of({case: CaseSummary.of(case, False, LabelRules()) for case in cases})
    return plan_for(settings, data, Description(channel_names, class_names))


def normalised(rule, values):
    unit = rule.to_unit_range(values)[None]
    return Standardisation.of([rule], unit, [(values.min(), values.max())])(torch.from_numpy(unit))[0].numpy()


def test_normalisations_equal_their_definitions():
    values = np.random.default_rng(0).normal(40, 300, (9, 9, 9)).astype(np.float32)
    np.testing.assert_allclose(
        normalised(Normalisation("zscore"), values), (values - values.mean()) / values.std(), atol=1e-4
    )
    inside = values[values > 0]
    expected = np.where(values > 0, (values - inside.mean()) / inside.std(), 0)
    np.testing.assert_allclose(normalised(Normalisation("zscore_nonzero"), values), expected, atol=1e-4)
    expected = (np.clip(values, *np.percentile(inside, [0.5, 99.5])) - inside.mean()) / inside.std()
    np.testing.assert_allclose(normalised(Normalisation.fit("ct", inside), values), expected, atol=1e-4)


def test_otsu_scaling_ignores_empty_space_and_cuts_a_noisy_background():
    values = np.repeat(np.float32([0, 30, 200, 600]), [900, 50, 49, 1]).reshape(10, 10, 10)
    assert 30 < otsu_threshold(values) < 200
    np.testing.assert_allclose(np.unique(normalised(Normalisation("otsu"), values)), [0, 0.075, 0.5, 1])
    np.testing.assert_allclose(np.unique(normalised(Normalisation("otsu"), values + 50)), [0, 0.06, 0.4, 1], atol=1e-6)


def test_a_plan_for_thick_ct_slices(tmp_path):
    image, labels = phantom(shape=(64, 60, 12))
    cases = [
        write_case(tmp_path, f"c{n}", image, labels * (labels < 300 + n), np.diag([1, 1, thickness, 1]))
        for n, thickness in enumerate([4.0, 5.0, 5.0])
    ]
    plan, architecture = derive_plan(VolumeSettings(), cases, ["CT"], {7: "shell"})
    assert plan.spacing == [4.2, 1, 1] and plan.channels[0].method == "ct"
    assert (plan.label_ids, plan.class_names) == ([0, 7, 300], ["background", "shell", "label_300"])
    assert plan.patch == [16, 64, 64] and parse_architecture(architecture).multiple == (4, 16, 16)
    small, _ = derive_plan(VolumeSettings(plan=PlanSettings(patch_voxels=10_000)), cases, [], {})
    assert 5_000 < np.prod(small.patch) <= 10_000 and small.patch[0] < small.patch[1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"plan": PlanSettings(patch=[18, 16, 16])}, r"Try \[20, 16, 16\]"),
        ({"model": ModelSettings("conv4 / max_pool+upsample / conv2")}, "needs 3 output channels"),
        ({"class_names": ["one"]}, r"each of the ids \[7, 300\]"),
    ],
)
def test_settings_that_do_not_fit_the_data(tmp_path, settings, cause):
    with pytest.raises(UserError, match=cause):
        derive_plan(VolumeSettings(**settings), [write_case(tmp_path, "a", *phantom())], [], {})


@pytest.mark.parametrize(
    ("shape", "voxels", "patch"), [([36, 50, 35], 50_000, [32, 48, 32]), ([300, 512, 512], 128**3, [128] * 3)]
)
def test_a_patch_loses_its_padding_before_its_long_side(shape, voxels, patch):
    assert fit_patch(shape, np.ones(3), voxels, lambda sides: [8, 8, 8]) == patch


def test_labels_on_another_grid_are_laid_through_the_affines(tmp_path):
    image, labels = phantom()
    case = write_case(tmp_path, "a", image, labels)
    grid = read_grid(case.images[0])
    finer = Grid(tuple(2 * np.array(grid.shape)), nibabel.affines.from_matvec(np.eye(3), [-0.5] * 3))
    turn = Reorientation(finer, "IAL")
    save(case.label, turn.apply(labels.repeat(2, 0).repeat(2, 1).repeat(2, 2)).astype(np.float32), turn.grid.affine)
    np.testing.assert_array_equal(labels_on(grid, case), labels)
    save(case.label, labels, nibabel.affines.from_matvec(np.eye(3), [500, 0, 0]))
    with pytest.raises(InputError, match="wholly outside"):
        labels_on(grid, case)


@pytest.mark.parametrize("placement", ["sliding_window", "align_top", "centre", "image"])
def test_the_model_grid_shows_the_scan_where_its_affine_says(placement):
    image, labels = phantom()
    image = np.pad(image * (labels > 0), 3)
    affine = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2) * [1.3, -1.0, 2.0], [3, 4, 5])
    scan = Volume(image[None], Grid(image.shape, affine))
    placed = place(scan, replace(PLAN, placement=placement))
    to_scan = placed.grid.indices_in(scan.grid)
    expected = ndimage.affine_transform(image / image.max(), to_scan, output_shape=placed.grid.shape, order=1)
    np.testing.assert_allclose(placed.image[0], expected, atol=1e-5)
    assert nibabel.aff2axcodes(placed.grid.affine) == ("S", "P", "L")
    slices = np.flatnonzero((placed.image[0] > 0.3).any(2).any(1))
    if placement == "align_top":
        assert slices[-1] >= 22
    elif placement == "centre":
        assert abs(slices[0] - (23 - slices[-1])) <= 1


def test_orientation_steps_turn_the_tensor_in_order():
    scan = Volume(phantom()[0][None], Grid((22, 18, 16), np.diag([2.0, 2, 2, 1])))
    turned = place(scan, replace(PLAN, axes=axes_after("flip_x+swap_xz+flip_y")))
    torch.testing.assert_close(turned.image, place(scan, PLAN).image.flip(3).transpose(1, 3).flip(2))


def test_shading_is_evened_out_and_contrast_kept():
    tissue = torch.tensor([0.35, 0.5]).repeat(24).expand(16, 16, 48)
    shaded = tissue * torch.linspace(0.8, 1.25, 16).view(16, 1, 1) * (torch.arange(16) > 1).view(16, 1)
    ratio = (remove_shading(shaded, np.full(3, 2.0)) / tissue)[:, 2:]
    assert ratio.std() < (shaded / tissue)[:, 2:].std() / 2
    assert (ratio[..., ::2].mean() / ratio[..., 1::2].mean() - 1).abs() < 0.01
