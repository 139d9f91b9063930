"""Heights above terrain, against made-up land whose true heights are known."""

import numpy as np
import pytest

from benchmarks.lidar_landforms import flight
from data.formats import las
from data.lidar.batches import collate, point_batch
from data.lidar.scan import Scan
from data.lidar.surveys.augment import SurveyAugmentation, augment_survey
from data.lidar.surveys.settings import SurveySettings
from data.lidar.surveys.surface import Surface
from tests.lidar.datasets import read_survey

LANDS = {
    "level": lambda x, y: 0 * x,
    "slope": lambda x, y: 0.4 * x - 0.3 * y,
    "hills": lambda x, y: 4 * np.sin(x / 18) * np.cos(y / 25),
}


def measured_heights(tmp_path, xyz):
    las.write_points(tmp_path / "a.las", xyz + np.array([515_000, 6_618_000, 900]), {})
    survey = read_survey(tmp_path / "a.las", SurveySettings(), [])
    return survey.xyz[np.argsort(survey.file_rows), 2]


@pytest.mark.parametrize("land", LANDS)
def test_heights_ignore_the_land_a_wide_roof_trees_and_low_strays(tmp_path, land):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 110, (2, 60_000))
    roof = (abs(x - 55) < 35) & (abs(y - 55) < 35)
    crown = (np.hypot(x - 100, y - 30) < 6) & (rng.random(len(x)) < 0.8)
    heights = 8.0 * roof + crown * rng.uniform(3, 12, len(x))
    heights[:60] = -rng.uniform(2.5, 40, 60)
    heights[0] = -900
    found = measured_heights(tmp_path, np.c_[x, y, LANDS[land](x, y) + heights + rng.normal(0, 0.02, len(x))])
    assert np.mean(abs(found - heights)[heights == 0] < 0.1) > 0.99
    assert found[heights == 8].min() > 3
    assert np.mean(found[:60] < -1) > 0.9


def test_terraces_are_ground_and_the_foot_of_a_wall_is_not_under_it(tmp_path):
    x, y = np.random.default_rng(0).uniform(0, 120, (2, 60_000))
    found = measured_heights(tmp_path, np.c_[x, y, 5.0 * (x > 30) + 5 * (x > 50)])
    assert found.min() > -0.5
    assert np.mean(abs(found) < 0.1) > 0.93


@pytest.mark.parametrize(("degrees", "density"), [(50, 3), (70, 6), (80, 3), (90, 3)])
@pytest.mark.parametrize("land", ["quarry", "terraces"])
def test_stepped_ground_is_ground_and_a_house_on_it_is_not(tmp_path, land, degrees, density):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 100, (2, density * 100**2))
    along, tread, rise = (np.hypot(x - 50, y - 50).clip(max=45.5), 15, 7) if land == "quarry" else (x, 16.7, 2.5)
    z = flight(along, tread, rise, degrees) + rng.normal(0, 0.02, len(x))
    house = (abs(x - 55) < 3) & (abs(y - 50) < 4) if land == "terraces" else (abs(x - 50) < 4) & (abs(y - 50) < 4)
    found = measured_heights(tmp_path, np.c_[x, y, z + 5 * house])
    assert np.mean(abs(found[~house]) < 0.15) > 0.98
    assert found[house].min() > 3


@pytest.mark.parametrize("density", [1, 4, 10])
def test_a_steep_roof_and_its_walls_are_no_bank(tmp_path, density):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 70, (2, density * 70**2))
    roof = (abs(x - 35) < 8) & (abs(y - 35) < 20)
    wall = np.c_[np.full(30 * density, 27.0), rng.uniform([15, 0], [55, 2.5], (30 * density, 2))]
    xyz = np.r_[np.c_[x, y, roof * (2.5 + 1.2 * np.minimum(8 - abs(x - 35), 20 - abs(y - 35)))], wall]
    found = measured_heights(tmp_path, xyz + rng.normal(0, 0.02, xyz.shape))
    assert np.mean(abs(found - xyz[:, 2]) < 0.5) > 0.99


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_few_points_in_a_line_have_finite_heights(tmp_path, count):
    assert np.isfinite(measured_heights(tmp_path, np.outer(np.arange(count), [30.0, 0, 1]))).all()


def test_a_surface_reproduces_a_plane_across_gaps():
    xy = np.random.default_rng(0).uniform(-60, 60, (3000, 2))
    z, gap = xy @ [0.3, -0.1], np.abs(xy).max(axis=1) < 30
    assert Surface.through(np.c_[xy, z][~gap], 1.0).at(xy) == pytest.approx(z, abs=0.002)


def test_one_low_point_moves_no_other_within_the_stride():
    xyz = np.random.default_rng(0).uniform(0, 9, (200, 3))
    samples = [point_batch(Scan.of(points), 0.5, []) for points in (xyz, np.r_[xyz, [[-3.3, 4, -3.2]]])]
    alone, with_stray = (sample.inputs["coords"][sample.inputs["voxels"][:200], 1:] % 16 for sample in samples)
    assert alone.equal(with_stray)
    batch = collate(samples).inputs
    assert batch["coords"][batch["voxels"][200:400], 1:].remainder(16).equal(alone)


def test_augmentation_keeps_ground_low_and_adds_only_unlabelled_points():
    rng = np.random.default_rng(0)
    xyz = np.c_[rng.uniform(-12, 12, (2000, 2)), np.repeat([0, 6], 1000)]
    scan = Scan.of(xyz, np.repeat([1, 2], 1000), intensity=rng.random(2000))
    settings = SurveyAugmentation(
        thinning=0.1, relief=0.05, tilt=0.3, stretch=0, jitter=0.01, strays=0.1, brightness=0.2
    )
    drawn = [augment_survey(scan, settings, rng) for _ in range(30)]
    for found in drawn:
        assert abs(found.xyz[found.labels == 1, 2]).max() < 0.25
        assert found.xyz[found.labels == 2, 2].min() > 3
    assert min(map(len, drawn)) < 500 < 2000 < max(map(len, drawn))
    assert max(np.count_nonzero(found.labels) for found in drawn) == 2000
    assert np.array_equal(scan.xyz, xyz.astype(np.float32))
