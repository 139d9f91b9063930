"""Visibility, view selection, cues and score sampling, each against a slow and plain reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from data.fusion import synthetic
from data.fusion.cameras import Camera, Lens
from data.fusion.cues import geometry_cues, image_cues, surface_normals
from data.fusion.ground import SolidGround, looks_down
from data.fusion.options import PrepareOptions
from data.fusion.photo_samples import sample_scores
from data.fusion.visibility import BlockedCloud, NearestViews
from tests.fusion.builders import LENS, LOOKING_DOWN, UTM


def visible_rows(xyz, camera, block_points=64, **options):
    cloud = BlockedCloud(xyz.copy(), block_points)
    return sorted(cloud.source_rows[cloud.visible(camera, PrepareOptions(**options))])


@pytest.mark.parametrize("seed", range(5))
def test_occlusion_uses_the_whole_cloud_whatever_the_blocks(seed):
    rng = np.random.default_rng(seed)
    xyz, camera = rng.uniform(-20, 20, (3000, 3)), synthetic.look_at("a", LENS, rng.normal(0, 9, 3), np.zeros(3))
    hit = camera.project(xyz)
    same_cell = (hit.u[:, None] // 4 == hit.u // 4) & (hit.v[:, None] // 4 == hit.v // 4)
    expected = hit.rows[hit.depth <= np.where(same_cell, hit.depth, np.inf).min(1) + 0.5 + 0.01 * hit.depth]
    assert 0 < len(expected) < len(hit.rows)
    assert visible_rows(xyz, camera) == expected.tolist()


def test_splatting_closes_the_gaps_of_a_sparse_roof():
    camera, xyz = Camera("a", LENS, LOOKING_DOWN, np.array([0, 0, 10.0])), np.array([[0.1, 0, 5], [1.5, 0, 0]])
    assert visible_rows(xyz, camera) == [0, 1]
    assert visible_rows(xyz, camera, splat_cells=1) == [0]


def test_visibility_agrees_with_ray_casting():
    rng = np.random.default_rng(0)
    village, camera = synthetic.Village(rng), synthetic.fly_around(rng, 1)[0]
    xyz = village.scan(rng, 30_000).xyz
    framed = camera.project(xyz).rows
    first_hit = village.cast(np.broadcast_to(camera.centre, (len(framed), 3)), xyz[framed] - camera.centre).xyz
    truly = np.linalg.norm(first_hit - xyz[framed], axis=1) < 0.05
    found = np.isin(framed, visible_rows(xyz, camera, 8192, cell_pixels=2))
    assert truly.mean() < 0.9 and truly[found].mean() > 0.95 and found[truly].mean() > 0.8


def test_a_roof_without_walls_casts_its_shadow_and_a_wire_does_not():
    x, y = np.mgrid[0:40:0.25, -10:10:0.25].reshape(2, -1)
    field = np.column_stack([x, y, 10.0 * ((x >= 10) & (x < 12))])
    wire = np.column_stack([np.full(200, 30), np.linspace(-10, 10, 200), np.full(200, 10)])
    camera = synthetic.look_at("a", Lens(1200, 900, 900, 900, 600, 450), np.array([-28, 0, 50.0]), np.array([20, 0, 0]))
    cloud = BlockedCloud(np.vstack([field, wire]) + UTM, 1024)
    camera = replace(camera, centre=camera.centre + UTM)
    x, y, z = (cloud.xyz - UTM).T
    shadow = (x > 12.5) & (x < 21) & (abs(y) < 9)  # the roof's far edge falls at x = 21.7
    lit = (x < 10) | (z > 0) | ((x > 22.5) & (x < 39))  # the wire's line falls past the field
    plain, solid = (
        np.isin(np.arange(len(x)), cloud.visible(camera, PrepareOptions(), ground=ground))
        for ground in (None, SolidGround(cloud.xyz))
    )
    assert plain[shadow].mean() > 0.5 and not solid[shadow].any() and solid[lit].all()


def test_the_solid_under_a_scattered_roof_reaches_near_its_edge_and_not_past_it():
    xy = np.random.default_rng(0).uniform(-20, 20, (10_000, 2))  # 0.4 apart
    inward = 12 - np.linalg.norm(xy, axis=1)
    solid = SolidGround(np.column_stack([xy, 10.0 * (inward > 0)])).heights(*xy.T) > 5
    assert solid[(inward > 0.2) & (inward < 0.6)].mean() > 0.8 and not solid[inward < 0].any()


@pytest.mark.parametrize("xyz", [[[0, 0, 0]], [[0, 0, 0], [0, 0, 0]], [[0, 0, 0], [3, 0, 0]], [[0, 0, 0], [1e6, 1, 0]]])
def test_a_cloud_with_no_area_hides_nothing(xyz):
    xyz = np.array(xyz, float)
    assert not SolidGround(xyz).hides(np.array([0, 0, 9.0]), xyz, 0.1).any()


def test_only_a_survey_from_above_has_solid_ground():
    level = synthetic.look_at("a", LENS, np.array([0, 0, 2.0]), np.array([20, 0, 0]))
    assert looks_down(synthetic.fly_around(np.random.default_rng(0), 9)) and not looks_down([level])


def test_the_nearest_cameras_are_kept_in_order_with_ties_by_number():
    rng = np.random.default_rng(0)
    xyz, centres = rng.integers(3, size=(200, 3)).astype(float), rng.integers(4, 6, size=(9, 3)).astype(float)
    cameras, sees = [Camera("", LENS, np.eye(3), centre) for centre in centres], rng.random((9, 200)) < 0.4
    nearest, table = NearestViews(xyz, 3), np.full((200, 3), -1)
    for number in rng.permutation(9):
        nearest.offer(number, cameras[number], np.flatnonzero(sees[number]))
    for number in range(9):
        table[nearest.chosen(number, cameras[number], np.flatnonzero(sees[number]))] = number
    for point, found in enumerate(table):
        expected = sorted(np.flatnonzero(sees[:, point]), key=lambda n: ((xyz[point] - centres[n]) ** 2).sum())[:3]
        assert found.tolist() == expected + [-1] * (3 - len(expected))


def test_image_cues_follow_their_formulas_across_patch_borders():
    photo = np.random.default_rng(0).integers(256, size=(300, 530, 3), dtype=np.uint8)
    rows, columns = np.array([4, 255, 256, 257, 295]), np.array([4, 256, 255, 512, 525])
    for row, column, found in zip(rows, columns, image_cues(photo, rows, columns), strict=True):
        rgb = photo[row - 4 : row + 5, column - 4 : column + 5] / 255
        wide = rgb @ [0.299, 0.587, 0.114]
        luma, rgb = wide[1:-1, 1:-1], rgb[1:-1, 1:-1]
        laplacian = wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:] - 4 * luma
        residual = luma - np.lib.stride_tricks.sliding_window_view(wide, (3, 3)).mean((2, 3))
        snr = 20 * np.log10((luma.mean() + 1e-4) / (residual.std() + 1e-4))
        saturation = (np.ptp(rgb, axis=2) / (rgb.max(2) + 1e-6)).mean()
        np.testing.assert_allclose(found, [luma.std(), np.log(laplacian.var() + 1e-8), snr, saturation], rtol=1e-5)


@pytest.mark.parametrize("level", [0, 255])
def test_image_cues_of_a_blank_photo_are_finite(level):
    assert np.isfinite(image_cues(np.full((9, 9, 3), level, np.uint8), np.array([0, 8]), np.array([8, 0]))).all()


def test_angle_and_distance_over_a_slope_far_from_the_origin():
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 100))
    xyz = np.column_stack([x, y, x * np.tan(0.3)]) + 5e6
    normals = surface_normals(KDTree(xyz), xyz[:1], 16)
    np.testing.assert_allclose(geometry_cues(xyz[:1], normals, xyz[0] + [0, 0, 20]), [[0.3, np.log(20)]], atol=1e-6)


@pytest.mark.parametrize("kind", ["probs", "logits"])
def test_scores_are_sampled_as_grid_sample_does(kind):
    torch.manual_seed(0)
    scores, places = torch.randn(4, 6, 9), torch.rand(200, 2)
    scores = scores.softmax(0) if kind == "probs" else scores
    sampled = torch.nn.functional.grid_sample(scores[None], 2 * places[None, None] - 1, "bilinear", "border", False)
    expected = sampled[0, :, 0].T if kind == "probs" else sampled[0, :, 0].T.softmax(1)
    np.testing.assert_allclose(sample_scores(scores.numpy(), *places.numpy().T, kind, "a.npy"), expected, atol=1e-3)
