"""Surveys through the engine: what is kept, what is warned of, other formats, and the terrain products."""

import laspy
import numpy as np
import plyfile
import pyproj
import pytest
import rasterio

from data.file_lists import LeftOut
from data.lidar.surveys.dataset import list_surveys
from data.split_names import SplitChoice
from engines import UserError, load_config
from engines.errors import InputError
from tests.lidar.test_task import infer, train

US_FOOT = 1200 / 3937
ORIGIN = np.array([300_000, 60_000, 50])
COUNT = 4000


def land(x, y):
    return 0.2 * (x - ORIGIN[0]) + ORIGIN[2]


def village(seed=0, count=COUNT):
    """Positions in metres, and classes."""
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0, 40, (2, count))
    roof = (x % 20 > 6) & (x % 20 < 14) & (y % 20 > 6) & (y % 20 < 14)
    x, y = x + ORIGIN[0], y + ORIGIN[1]
    return np.c_[x, y, land(x, y) + 6 * roof + rng.normal(0, 0.02, count)], np.where(roof, 6, 2)


def write(path, xyz, classes, epsg=32618, **fields):
    header = laspy.LasHeader(version="1.2", point_format=1)
    xyz = xyz / (US_FOOT if epsg == 2263 else 1)
    header.offsets, header.scales = np.floor(xyz.min(axis=0)), np.full(3, 0.001)
    if epsg:
        header.add_crs(pyproj.CRS(epsg))
    cloud = laspy.LasData(header)
    cloud.xyz, cloud.classification = xyz, classes
    for name, values in {"intensity": np.random.default_rng(0).integers(0, 4096, len(xyz)), **fields}.items():
        cloud[name] = values
    path.parent.mkdir(parents=True, exist_ok=True)
    cloud.write(path)


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    root = tmp_path_factory.mktemp("village") / "data"
    write(root / "Training Set/a.laz", *village(1))
    write(root / "valid/a.laz", *village(2))
    write(root / "test/a.laz", *village(3))
    return train("lidar/las", root, "train.max_steps=30", "optimizer.lr=0.02")


def output(folder, line, kind="labels"):
    return folder / "out" / line["outputs"][kind]


def test_training_says_what_it_understood(run_dir):
    log = "".join(path.read_text() for path in (run_dir / "logs").glob("*.log"))
    assert f"building ({np.sum(village(1)[1] == 6)})" in log
    assert "1 survey(s) outside the training and validation folders, such as test/a.laz" in log


def test_noise_withheld_and_chosen_classes_are_kept_and_strays_become_noise(run_dir, tmp_path):
    xyz, truth = village()
    classes = np.ones(COUNT, np.uint8)
    classes[:10], classes[10:20], classes[20:30], classes[30:40] = 7, 18, 4, 6
    xyz[:30, 2] += np.repeat([-8, 90, 3], 10)
    xyz[40:45, 2] -= 20
    write(tmp_path / "in/noisy.laz", xyz, classes, withheld=(np.arange(COUNT) // 10 == 2))
    intensity = laspy.read(tmp_path / "in/noisy.laz").intensity[30:]
    write(tmp_path / "in/without.laz", xyz[30:], classes[30:], intensity=intensity)
    lines = infer(run_dir, tmp_path / "in", tmp_path / "out", "task.inference.keep_classes=[6]")
    found, without = (np.array(laspy.read(output(tmp_path, line)).classification) for line in lines.values())
    assert found[:45].tolist() == [*classes[:40], *[7] * 5]
    assert np.mean(found[30:] == without) > 0.999
    assert np.mean(found[45:] == truth[45:]) > 0.98
    line = lines["noisy.laz"]
    assert (line["kept"], line["low_noise"], sum(line["classes"].values())) == (40, 5, COUNT - 45)
    assert not line.get("warnings")


def test_classes_that_were_never_learnt_stay(run_dir, tmp_path):
    xyz, truth = village()
    classes = np.r_[np.repeat([9, 14, 5, 6, 1, 0], 10), truth[60:]]
    write(tmp_path / "in/a.laz", xyz, classes)
    line = infer(run_dir, tmp_path / "in", tmp_path / "out", "task.inference.confidence=true")["a.laz"]
    cloud = laspy.read(output(tmp_path, line))
    assert np.array_equal(np.array(cloud.classification)[:60], np.r_[classes[:30], truth[30:60]])
    assert cloud.confidence[:30].max() == 0 < 1 / 6 < cloud.confidence[30:].min() <= cloud.confidence.max() <= 1
    line = infer(run_dir, tmp_path / "in", tmp_path / "out", "task.inference.keep_unlearnt=false")["a.laz"]
    assert np.array_equal(np.array(laspy.read(output(tmp_path, line)).classification)[:60], truth[:60])


def test_a_roof_with_too_little_ground_around_it_is_left_as_it_was(run_dir, tmp_path):
    x, y = np.random.default_rng(0).uniform(0, 60, (2, 9000))
    roof = x > 12
    xyz = np.c_[x, y, 9.0 * roof] + ORIGIN
    write(tmp_path / "in/wall.laz", xyz, np.ones(len(x), int))
    write(tmp_path / "in/roof.laz", xyz[roof], np.full(roof.sum(), 6))
    lines = infer(run_dir, tmp_path / "in", tmp_path / "out", "task.inference.heights=true")
    cloud = laspy.read(output(tmp_path, lines["wall.laz"]))
    assert np.mean(cloud.classification == np.where(roof, 1, 2)) > 0.98
    assert np.mean(np.isnan(cloud.HeightAboveGround) == roof) > 0.98
    assert set(laspy.read(output(tmp_path, lines["roof.laz"])).classification) == {6}
    assert all("may be a roof" in " ".join(line["warnings"]) for line in lines.values())


def test_files_are_classified_with_their_neighbours_and_again_when_one_changes(run_dir, tmp_path):
    x, y = np.random.default_rng(0).uniform(0, 75, (2, 12_000))
    roof, pieces = (abs(x - 37) < 25) & (abs(y - 37) < 25), (x // 25 * 3 + y // 25).astype(int)
    xyz = np.c_[x, y, 6.0 * roof] + ORIGIN
    write(tmp_path / "in/whole.las", xyz, 0 * pieces, intensity=np.full(len(x), 500))
    for number in range(9):
        rows = pieces == number
        write(tmp_path / f"in/{number}.las", xyz[rows], 0 * pieces[rows], intensity=np.full(rows.sum(), 500))

    def classes(line):
        return np.array(laspy.read(output(tmp_path, line)).classification)

    lines = infer(run_dir, tmp_path / "in", tmp_path / "out", "task.inference.terrain_cell=1")
    whole = classes(lines["whole.las"])
    assert np.mean(whole == np.where(roof, 6, 2)) > 0.97
    for number in range(9):
        assert np.mean(classes(lines[f"{number}.las"]) == whole[pieces == number]) > 0.998
    with rasterio.open(output(tmp_path, lines["4.las"], "terrain")) as raster:
        assert abs(raster.read(1, masked=True) - ORIGIN[2]).max() < 0.01

    for number in (0, 1, 2, 3, 5, 6, 7, 8):  # the middle file is now part of a plain
        rows = pieces == number
        write(tmp_path / f"in/{number}.las", xyz[rows] * [1, 1, 0] + [0, 0, ORIGIN[2] + 6], 0 * pieces[rows])
    lines = infer(run_dir, tmp_path / "in", tmp_path / "out", "task.inference.terrain_cell=1")
    assert np.mean(classes(lines["4.las"]) == 2) > 0.97


def test_a_damaged_neighbour_fails_alone(run_dir, tmp_path):
    xyz, classes = village()
    write(tmp_path / "in/a.laz", xyz, classes)
    write(tmp_path / "in/b.laz", xyz + np.array([40, 0, 8]), classes)
    (tmp_path / "in/b.laz").write_bytes((tmp_path / "in/b.laz").read_bytes()[:-3000])
    lines = infer(run_dir, tmp_path / "in", tmp_path / "out")
    assert "b.laz" in lines["b.laz"]["error"]
    assert "b.laz" in lines["a.laz"]["warnings"][0]


@pytest.mark.parametrize("epsg", [4326, 4978])
def test_degrees_and_earth_centred_files_get_the_classes_of_projected_ones(run_dir, tmp_path, epsg):
    xyz, truth = village()
    places = np.c_[
        *pyproj.Transformer.from_crs(pyproj.CRS(32618).to_3d(), pyproj.CRS(epsg).to_3d(), True).transform(*xyz.T)
    ]
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.offsets, header.scales = np.floor(places[0]), [1e-8, 1e-8, 1e-3] if epsg == 4326 else [1e-3] * 3
    header.add_crs(pyproj.CRS(epsg))
    cloud = laspy.LasData(header)
    cloud.xyz, cloud.intensity = places, np.random.default_rng(0).integers(0, 4096, COUNT)
    cloud.write(tmp_path / "a.las")
    line = infer(run_dir, tmp_path / "a.las", tmp_path / "out", "task.inference.terrain_cell=1")["a.las"]
    found = laspy.read(output(tmp_path, line))
    assert np.array_equal([found.X, found.Y, found.Z], [cloud.X, cloud.Y, cloud.Z])
    assert np.mean(found.classification == truth) > 0.98
    with rasterio.open(output(tmp_path, line, "terrain")) as raster:
        assert next(raster.sample([ORIGIN[:2] + 20.5])) == pytest.approx(land(*ORIGIN[:2] + 20.5), abs=0.1)


def test_unfamiliar_surveys_get_a_warning_that_names_the_cause(run_dir, tmp_path):
    xyz, classes = village()
    write(tmp_path / "in/sparse.las", xyz[:300], classes[:300])
    write(tmp_path / "in/flat.las", xyz, classes, intensity=np.full(COUNT, 255))
    write(tmp_path / "in/glare.las", xyz, classes, intensity=np.where(np.arange(COUNT) % 20, 10, 60_000))
    write(tmp_path / "in/unitless.las", xyz, classes, epsg=None)
    write(tmp_path / "in/all_noise.las", xyz, np.full(COUNT, 7))
    lines = infer(run_dir, tmp_path / "in", tmp_path / "out")
    causes = {"sparse": "square metre", "flat": "one value of 'intensity'", "glare": "spread", "unitless": "no units"}
    for name, cause in causes.items():
        assert [cause in warning for warning in lines[f"{name}.las"]["warnings"]] == [True], name
    assert lines["all_noise.las"]["kept"] == COUNT


def test_a_survey_too_sparse_to_show_any_shape_keeps_its_classes(run_dir, tmp_path):
    xyz, classes = village()
    write(tmp_path / "in/scattered.las", (xyz[:200] - xyz[0]) * [20, 20, 1] + xyz[0], classes[:200])
    line = infer(run_dir, tmp_path / "in", tmp_path / "out")["scattered.las"]
    assert line["unsettled"] == 200 and any("too sparse" in warning for warning in line["warnings"])
    assert np.array_equal(laspy.read(output(tmp_path, line, "labels")).classification, classes[:200])


@pytest.mark.parametrize(("epsg", "unit"), [(32618, 1), (2263, US_FOOT)])
def test_the_raster_and_heights_are_in_the_files_system_and_units(run_dir, tmp_path, epsg, unit):
    xyz, classes = village()
    lake = (xyz[:, :2] > ORIGIN[:2] + 32).all(axis=1)
    xyz, classes = xyz[~lake], classes[~lake]
    write(tmp_path / "in/a.laz", xyz, 0 * classes, epsg)
    wanted = ["task.inference.heights=true", "task.inference.terrain_cell=0.125"]  # several blocks
    line = infer(run_dir, tmp_path / "in/a.laz", tmp_path / "out", *wanted)["a.laz"]
    heights = laspy.read(output(tmp_path, line)).HeightAboveGround * unit
    assert np.quantile(abs(heights - 6 * (classes == 6)), 0.99) < 0.12
    with rasterio.open(output(tmp_path, line, "terrain")) as raster:
        assert (raster.crs.to_epsg(), raster.res[0] * unit) == (epsg, pytest.approx(0.125))
        sampled = np.concatenate(list(raster.sample(xyz[::20, :2] / unit))) * unit
        assert next(raster.sample([(ORIGIN[:2] + 39) / unit])) == raster.nodata
    assert np.quantile(abs(sampled - land(*xyz[::20, :2].T)), 0.99) < 0.1


def test_a_ply_is_labelled_into_a_laz_that_keeps_its_fields(run_dir, tmp_path):
    xyz, classes = village()
    xyz[5] = np.nan
    rng = np.random.default_rng(0)
    intensity, red = rng.random(COUNT, "f4") - 0.5, rng.integers(0, 256, COUNT, "u1")
    names = "x,y,z,scalar_Intensity,red,label"
    rows = np.rec.fromarrays([*xyz.T, intensity, red, classes.astype("i2")], names=names)
    (tmp_path / "in").mkdir()
    plyfile.PlyData([plyfile.PlyElement.describe(rows, "vertex")], byte_order=">").write(tmp_path / "in/a.ply")
    line = infer(run_dir, tmp_path / "in", tmp_path / "out")["a.ply"]
    cloud = laspy.read(output(tmp_path, line))
    kept = np.delete(np.arange(COUNT), 5)
    assert np.array_equal(cloud.source_index, kept)
    assert abs(cloud.xyz - xyz[kept]).max() < 1e-4
    assert np.array_equal(cloud.source_scalar_Intensity, intensity[kept])
    assert np.array_equal(cloud.red >> 8, red[kept])
    assert np.mean(cloud.classification == cloud.label) > 0.98
    assert "1 point(s) have no position" in line["warnings"][0]

    with pytest.raises(UserError, match=r"no field 'classification'.*label"):
        train("lidar/las", tmp_path / "in")
    train("lidar/las", tmp_path / "in", "task.las.label_field=label")


def test_unclassified_surveys_are_refused_for_training(tmp_path):
    write(tmp_path / "data/a.las", village(count=200)[0], np.zeros(200, np.uint8))
    with pytest.raises(UserError, match="Use classified surveys"):
        train("lidar/las", tmp_path / "data")


def test_an_id_that_is_learnt_is_not_left_out_as_noise():
    assert load_config("lidar/las", ["task.classes={ground: [1], pole: [7]}"]).task.las_in_effect.leave_out == [18]


@pytest.mark.parametrize(
    ("files", "train_files", "val_files", "left_out"),
    [
        ("a.laz b.LAS notes.txt", "a.laz b.LAS", None, 1),
        ("Train/a.laz Validation/b.laz Test/c.laz", "Train/a.laz", "Validation/b.laz", 1),
        ("train/a.laz train/a.ply test/c.laz", "train/a.laz", None, 2),
        ("a.e57 test/c.e57", "a.e57", None, 1),
        ("2019/a.laz dev/b.laz", "2019/a.laz", "dev/b.laz", 0),
    ],
)
def test_splits_are_found_and_every_other_file_is_counted(tmp_path, files, train_files, val_files, left_out):
    for name in files.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    left = LeftOut(tmp_path)
    found = [
        list_surveys(tmp_path, ["train"], 0.2, SplitChoice(), left),
        list_surveys(tmp_path, ["val"], 0.2, SplitChoice(), LeftOut(tmp_path)),
    ]
    names = [" ".join(path.relative_to(tmp_path).as_posix() for path in paths) for paths, _ in found]
    assert names == [train_files, val_files or train_files]
    assert [part for _, part in found] == ([(0, 1)] * 2 if val_files else [(0, 0.8), (0.8, 1)])
    assert left.counts.total() == left_out


def test_two_validation_folders_are_refused(tmp_path):
    for name in ("train", "val", "valid"):
        (tmp_path / name).mkdir()
    with pytest.raises(InputError, match=r"task\.splits\.val"):
        list_surveys(tmp_path, ["train"], 0.2, SplitChoice(), LeftOut(tmp_path))
