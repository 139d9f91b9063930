"""A survey in many files: which of them belong together, and that the cuts change nothing."""

import laspy
import numpy as np
import pytest

from data.formats import las
from data.lidar.surveys.files import open_survey
from data.lidar.surveys.neighbours import BLOCK, Neighbours
from data.lidar.surveys.reader import Recent, SurveyReader
from data.lidar.surveys.settings import SurveySettings
from tests.lidar.test_datasets import open_split
from tests.lidar.test_surveys import write

SETTINGS = SurveySettings()
CORNER = np.array([800 * BLOCK - 30, 150 * BLOCK + 100, 50])  # the hall lies in two blocks


def hall(density=3, side=130):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, side, (2, density * side**2))
    roof = (abs(x - 65) < 45) & (abs(y - 65) < 40)
    return np.c_[x, y, 0.05 * x + 8 * roof + rng.normal(0, 0.02, len(x))] + CORNER, np.where(roof, 6, 2)


def read(reader, path, neighbours=()):
    with open_survey(path, SETTINGS) as file:
        tiles = reader.read(file, neighbours)[0]
    own = np.flatnonzero(tiles.file_rows >= 0)
    own = own[np.argsort(tiles.file_rows[own])]
    return np.c_[tiles.xyz[own, 2], tiles.attributes[own, 0]]


@pytest.mark.parametrize(("seed", "epsg"), [(0, 32618), (1, 2263)])
def test_cuts_change_neither_heights_nor_brightness(tmp_path, monkeypatch, seed, epsg):
    (xyz, classes), rng = hall(), np.random.default_rng(seed)
    intensity = rng.integers(800, 1200, len(xyz)) + 1000 * (classes == 6)
    write(tmp_path / "whole.las", xyz, classes, epsg, intensity=intensity)
    whole = read(SurveyReader(SETTINGS, ["intensity"]), tmp_path / "whole.las")
    assert np.quantile(abs(whole[:, 0] - 8 * (classes == 6)), 0.99) < 0.15

    pieces = sum(4**axis * np.digitize(xyz[:, axis] - CORNER[axis], np.sort(rng.uniform(9, 120, 3))) for axis in (0, 1))
    paths = {number: tmp_path / f"{number}.las" for number in rng.permutation(np.unique(pieces))}
    for number, path in paths.items():
        write(path, xyz[pieces == number], classes[pieces == number], epsg, intensity=intensity[pieces == number])
    reads, read_chunks = [], las.read_chunks
    monkeypatch.setattr(las, "read_chunks", lambda path: reads.append(path) or read_chunks(path))
    neighbours, reader = Neighbours(list(paths.values()), SETTINGS), SurveyReader(SETTINGS, ["intensity"])
    for number, path in paths.items():
        assert abs(read(reader, path, neighbours.of(path)) - whole[pieces == number]).max() < 0.05
    assert len(reads) <= 3 * len(paths)


def square(path, east, north, side=50, **keys):
    xyz = np.random.default_rng(0).uniform(0, [side, side, 1], (200, 3)) + CORNER + [east, north, 0]
    write(path, xyz, np.full(200, 2), **keys)
    return path


def test_neighbours_join_up_in_one_system_and_never_cover_the_same_place(tmp_path):
    files = {
        name: square(tmp_path / f"{name}.laz", east, north, **keys)
        for name, east, north, keys in [
            ("2019/a", 0, 0, {}), ("2019/b", 50, 0, {}), ("2020/a", 0, 0, {}), ("2020/b", 50, 0, {}),
            ("buffered", 90, -10, {"side": 70}), ("other_zone", 0, 50, {"epsg": 32619}), ("island", 0, -120, {}),
            ("far", 5000, 0, {}),
        ]
    }  # fmt: skip
    (tmp_path / "broken.laz").write_bytes(b"LASF")
    neighbours = Neighbours([*files.values(), tmp_path / "broken.laz"], SETTINGS)
    for year in ("2019", "2020"):
        assert neighbours.of(files[f"{year}/a"]) == (files[f"{year}/b"], files["buffered"])
    for path in (files["other_zone"], files["island"], files["far"], tmp_path / "broken.laz"):
        assert neighbours.of(path) == ()


def test_a_neighbour_with_another_bit_depth_leaves_the_brightness_alone(tmp_path):
    dim = square(tmp_path / "a.las", 0, 0, intensity=np.full(200, 100))
    bright = square(tmp_path / "b.las", 50, 0, intensity=np.full(200, 25_600))
    for path, other in [(dim, bright), (bright, dim)]:
        assert read(SurveyReader(SETTINGS, ["intensity"]), path, [other])[:, 1] == pytest.approx(np.tanh(0.5))


def test_a_training_file_of_nothing_but_roof_is_levelled_on_its_neighbours(tmp_path):
    xyz, classes = hall()
    middle = (abs(xyz[:, :2] - CORNER[:2] - 65) < 20).all(axis=1)
    sides = np.where(
        middle,
        0,
        1
        + np.where(abs(xyz[:, 0] - CORNER[0] - 65) < 20, xyz[:, 1] > CORNER[1] + 65, 2 + (xyz[:, 0] > CORNER[0] + 65)),
    )
    for number in range(5):
        write(tmp_path / f"val/{number}.las", xyz[sides == number], classes[sides == number])
    ((scan, own),) = open_split(tmp_path, "val", "las")[0].pieces
    assert own.sum() == len(laspy.read(tmp_path / "val/0.las"))
    assert scan.xyz[:, 2] == pytest.approx(8, abs=0.2)


def test_what_is_remembered_is_what_the_last_file_used_and_a_budget_more():
    recent, made = Recent(), []

    def use(*keys):
        for key in keys:
            recent.get(key, lambda key=key: made.append(key) or (np.zeros(100, "u1"),))
        recent.trim(150)

    for keys in ("abc", "abc", "d", "c", "b"):
        use(*keys)
    assert "".join(made) == "abcdb"
