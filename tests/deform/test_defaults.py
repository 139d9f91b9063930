"""What `deform/pair` decides by itself: how free a transform to fit, how far to trust headers, what stays still."""

import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy import ndimage

from data.deform.intensities import background_of, without_padding
from tests.deform.scenes import load, motion, organ, register, smooth_field, texture

SHAPE = (96, 88)


def noisy(image, seed):
    return (image + np.random.default_rng(seed).normal(0, 1.5, image.shape)).astype(np.float32)


def test_a_lesion_keeps_its_growth_unless_the_field_is_forced(tmp_path):
    image, radius = organ(SHAPE)[0], np.linalg.norm(np.indices(SHAPE).T - [40, 46], axis=-1).T
    before, after = (ndimage.gaussian_filter(np.where(radius < size, 0, image), 0.5) for size in (3, 4.5))
    placed = motion(2, 5, 4)
    columns = {
        "fixed": (noisy(before, 0),),
        "moving": (noisy(after, 1), placed),
        "moving_labels": ((radius < 4.5).astype(np.uint8), placed),
    }
    line = register(tmp_path, **columns)
    area = (radius < 4.5).sum()
    assert (line["stopped_at"], line["movement"], load(line["labels"]).sum()) == ("rigid", 0, area)
    assert line["label_areas"] == {"labels": {"1": pytest.approx({"before": area, "after": area}, rel=1e-5)}}

    forced = register(tmp_path, "task.inference.stop_early=false", **columns)
    assert forced["stopped_at"] == "deformable"
    assert forced["label_areas"]["labels"]["1"]["after"] == load(forced["labels"]).sum() < 0.8 * area


@pytest.mark.parametrize(("scale", "bend", "stage"), [(1.06, 0, "affine"), (1, 2, "deformable")])
def test_a_freer_transform_is_fitted_where_the_pair_needs_it(tmp_path, scale, bend, stage):
    image = organ(SHAPE)[0]
    bent = ndimage.map_coordinates(image, np.indices(SHAPE) + smooth_field(1, SHAPE, bend).numpy())
    line = register(tmp_path, fixed=(noisy(bent, 0),), moving=(noisy(image, 1), motion(2, 5, 4, scale)))
    assert line["stopped_at"] == stage


def test_scattered_slices_always_get_a_field(tmp_path):
    image, mask = organ(SHAPE)[0], np.indices(SHAPE)[0] % 12 < 2
    line = register(tmp_path, fixed=(image,), moving=(image,), fixed_mask=(mask.astype(np.uint8),))
    assert line["stopped_at"] == "deformable"


def test_a_core_slides_and_the_wall_stays(tmp_path):
    x, y = np.indices(SHAPE).astype(float)
    core = abs(x - 48) < 28
    image = np.where(core, 0.6 * texture(0, SHAPE), 100 + texture(1, SHAPE))
    truth = core * 4 * (1 - y / SHAPE[1]) ** 1.5
    fixed = ndimage.map_coordinates(image, [x, y + truth], mode="nearest")
    line = register(tmp_path, fixed=(noisy(fixed, 0),), moving=(noisy(image, 1),))
    errors = np.linalg.norm(load(line["field"])[:, :, 0, 0] - truth[..., None] * [0, -1], axis=-1)
    assert errors[~core].mean() < 0.3
    assert errors[core].mean() < 0.4
    assert line["folding"] == 0


def test_a_header_is_not_overruled_for_a_slightly_better_fit(tmp_path):
    """The outline fits either way round. The texture is unrelated, but for a small patch that fits upside down."""
    fixed, moving = organ(SHAPE, 0)[0], organ(SHAPE, 1)[0]
    moving[34:62, 30:58] = fixed[34:62, 30:58][::-1, ::-1]
    line = register(tmp_path, "task.inference.stages=[rigid]", fixed=(fixed,), moving=(moving,))
    assert line["affine_ras"][0][0] > 0.9


def test_a_ct_slab_finds_its_level_in_another_person(shared_data, tmp_path):
    names = {"fixed": "ct_slab", "fixed_labels": "ct_slab_labels", "moving": "ct", "moving_labels": "ct_labels"}
    files = {column: shared_data / f"clinic/abdomen/{name}.nii.gz" for column, name in names.items()}
    line = register(tmp_path, "task.inference.stages=[rigid]", **files)
    assert line["dice"] > 0.6
    assert "warnings" not in line
    assert line["label_volumes_ml"]["labels"]["5"]["before"] == pytest.approx(
        (load(files["moving_labels"]) == 5).sum() * 0.027
    )


def test_a_warped_ct_is_padded_with_air(tmp_path):
    ct = 10 * organ(SHAPE)[0] - 1000
    part = ct[:, 30:70], from_matvec(np.eye(3), [0, 30, 0])
    warped = load(register(tmp_path, "task.inference.stages=[rigid]", fixed=(ct,), moving=part)["warped"])
    assert np.unique(warped[:, :25]).tolist() == [pytest.approx(-1000, abs=1)]


def test_the_background_of_a_slide_is_white_and_a_scanners_padding_is_air():
    image = organ(SHAPE)[0]
    assert background_of(255 - image) == 255
    ct = np.pad(10 * image - 1000, 5, constant_values=-3024)
    assert background_of(ct) == -1024
    assert np.array_equal(without_padding(phase := 80 * texture(0, SHAPE) - 4000), phase)
