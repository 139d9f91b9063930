from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from data.lidar.augment import Augmentation, augment, laser_mix, polar_mix
from data.lidar.batches import CylinderGrid, RangeImage, cylinder_batch, range_batch, voxel_batch
from data.lidar.scan import Scan
from data.lidar.simulated import SimulatedScans, Simulation, simulate
from data.lidar.surveys.augment import NO_AUGMENTATION
from data.lidar.training_set import TrainingSet

SENSOR = Simulation(train_scans=5, rings=32, columns=96)
STREET = simulate(SENSOR, "train", 0)


def marked(label):
    return replace(STREET, labels=np.full(len(STREET), label))


def test_a_voxel_takes_its_first_point_and_every_point_finds_its_voxel():
    sample = voxel_batch(STREET, 0.5, ["x", "y", "z", "intensity"])
    cells = np.rint(STREET.xyz / 0.5)
    assert np.array_equal(sample.inputs["coords"][sample.point_cells, 1:], cells - cells.min(axis=0))
    first = [sample.point_cells.tolist().index(voxel) for voxel in range(len(sample.targets))]
    assert np.array_equal(sample.inputs["features"][:, :3], STREET.xyz[first])
    assert np.array_equal(sample.targets, STREET.labels[first])


def test_a_voxel_can_take_the_mean_and_spread_of_its_points():
    sample = voxel_batch(Scan.of(np.array([[5, 0, 0.1], [0, 0, 0], [5, 0, 0.3]])), 1.0, ["z"], "mean_and_spread")
    assert sample.inputs["features"].flatten().tolist() == pytest.approx([0, 0, 0.2, 0.1**0.5])
    assert sample.points_per_cell().tolist() == [1, 2]


def test_a_cylinder_cell_takes_its_commonest_label_and_outliers_are_clamped():
    xyz = np.array([[10, 0, 0]] * 6 + [[0, 90, 9]])
    sample = cylinder_batch(Scan.of(xyz, [0, 0, 0, 2, 3, 3, 1]), CylinderGrid(), [])
    assert sample.inputs["coords"].tolist() == [[0, 95, 179, 20], [0, 479, 269, 31]]
    assert sample.targets.tolist() == [3, 1]


def test_a_pixel_shows_its_nearest_point():
    xyz = np.array([[20, 0, 0], [10, 0, 0], [0, 8, -8]])
    sample = range_batch(Scan.of(xyz, [1, 2, 3], intensity=np.array([0.1, 0.2, 0.3])), RangeImage(), ["intensity"])
    assert sample.point_cells.tolist() == [6 * 512 + 256, 6 * 512 + 256, 63 * 512 + 128]
    assert sample.inputs["image"][0, :, 6, 256].tolist() == pytest.approx([0.2, 0, 0, 0.2, 0.125, 1])
    assert sample.targets[sample.targets > 0].tolist() == [2, 3]
    assert sample.inputs["image"][0, -1].sum() == 2


def test_rpvnet_rows_are_the_rings_read_before_mixing():
    mixed = polar_mix(STREET, STREET, [1], np.random.default_rng(0)).moved(1.0, shift=[0, 0, 2])
    sample = voxel_batch(mixed, 0.001, ["z"], image=RangeImage(32, 96))
    assert set(STREET.rings) == set(range(32))
    assert np.array_equal(sample.inputs["pixels"][sample.point_cells, 0], mixed.rings)


def test_lasermix_alternates_bands_from_both_scans():
    mixed = laser_mix(marked(1), marked(2), 4, 0, -20)
    assert len(mixed) == len(STREET)
    for label, top, bottom in [(1, 90, -5), (2, -5, -10), (1, -10, -15), (2, -15, -90)]:
        assert set(mixed.labels[(mixed.inclination < top) & (mixed.inclination > bottom)]) == {label}


def test_polarmix_swaps_half_a_scan_half_the_time_and_pastes_at_fresh_angles():
    partner = Scan.of(np.vstack([STREET.xyz, [5, 0, 0]]), [2] * len(STREET) + [3], intensity=np.zeros(len(STREET) + 1))
    swaps, angles = 0, set()
    for seed in range(40):
        mixed = polar_mix(marked(1), partner, [3], np.random.default_rng(seed))
        swapped = mixed.select(mixed.labels == 2)
        assert np.count_nonzero(mixed.labels < 3) == len(STREET)
        assert not len(swapped) or 0.4 < len(swapped) / len(STREET) < 0.6
        swaps += bool(len(swapped))
        yaws = np.degrees(mixed.azimuth[-3:]) % 360
        assert yaws[0] == 0 < yaws[1] < 120 < yaws[2] < 240
        angles.add(yaws[1])
    assert 12 < swaps < 28
    assert len(angles) == 40


def test_geometry_is_a_similarity_that_keeps_z_up_and_mirrors_half_the_time():
    axes, mirrored = Scan.of(np.vstack([np.zeros(3), np.eye(3)])), Counter()
    for seed in range(40):
        moved = augment(axes, None, Augmentation(0, 0, survey=NO_AUGMENTATION), [], np.random.default_rng(seed)).xyz
        matrix = moved[1:] - moved[0]
        assert 0.9 <= matrix[2, 2] <= 1.1
        assert np.allclose(matrix @ matrix.T, matrix[2, 2] ** 2 * np.eye(3), atol=1e-5)
        mirrored[np.linalg.det(matrix) < 0] += 1
    assert min(mirrored[True], mirrored[False]) > 10


def test_a_sector_has_the_width_asked_for():
    settings = Augmentation(0, 0, sector_degrees=90, shift=0, survey=NO_AUGMENTATION)
    floor = STREET.select(STREET.rings == 31)
    assert len(augment(floor, None, settings, [], np.random.default_rng(0))) == len(floor) // 4


def test_each_draw_mixes_with_a_fresh_partner_other_than_itself():
    class Marked(SimulatedScans):
        def draw(self, index, rng):
            return marked(index)

    samples = TrainingSet(
        Marked(SENSOR, "train"), Augmentation(1, 0, survey=NO_AUGMENTATION), [], lambda scan: frozenset(scan.labels)
    )
    np.random.seed(0)
    assert {samples[2] for _ in range(30)} == {frozenset({2, other}) for other in (0, 1, 3, 4)}
