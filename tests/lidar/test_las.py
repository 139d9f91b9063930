import laspy
import numpy as np
import pyproj
import pytest

from data.formats import crs, las
from engines.errors import InputError
from funcs.cloud_pictures import BACKGROUND, UNLABELLED, birds_eye

UTM = np.array([515_000.0, 6_618_000.0, 100.0])


def old_format_file(path, count=500):
    """LAS 1.2, format 3, with every standard field filled at random and a scaled extra dimension."""
    rng = np.random.default_rng(0)
    header = laspy.LasHeader(version="1.2", point_format=3)
    header.add_extra_dim(laspy.ExtraBytesParams("height", "i2", scales=np.array([0.01]), offsets=np.array([5.0])))
    header.offsets = UTM
    cloud = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(count, header=header))
    for dimension in header.point_format.standard_dimensions:
        cloud[dimension.name] = rng.integers(0, min(dimension.max, 90) + 1, count)
    cloud["height"] = rng.uniform(0, 30, count)
    cloud.write(path)
    return laspy.read(path)


def test_written_points_keep_millimetres_in_utm(tmp_path):
    xyz = UTM + np.random.default_rng(0).uniform(0, 900, (300, 3))
    las.write_points(tmp_path / "a.laz", xyz, {"samples": np.arange(300, dtype=np.uint16)})
    chunks = list(las.read_chunks(tmp_path / "a.laz", chunk_points=128))
    assert [len(chunk) for chunk in chunks] == [128, 128, 44]
    assert np.abs(np.concatenate([las.coordinates(chunk) for chunk in chunks]) - xyz).max() < 0.00051
    assert laspy.read(tmp_path / "a.laz")["samples"].tolist() == list(range(300))


def test_a_class_above_31_upgrades_the_format_and_loses_nothing(tmp_path):
    before = old_format_file(tmp_path / "old.las")
    las.copy_with_fields(tmp_path / "old.las", tmp_path / "new.laz", {"classification": np.full(500, 208, np.uint8)})
    after = laspy.read(tmp_path / "new.laz")
    assert (str(after.header.version), after.point_format.id) == ("1.4", 7)
    assert set(after.classification) == {208}
    assert np.allclose(after.scan_angle * 0.006, before.scan_angle_rank, atol=0.003)
    for name in set(before.point_format.dimension_names) - {"classification", "scan_angle_rank"}:
        assert np.array_equal(after[name], before[name]), name


def test_a_coordinate_system_in_an_extended_record_is_read_and_kept(tmp_path):
    wkt = pyproj.CRS("EPSG:26910+8228").to_wkt("WKT1_GDAL")  # metres across, feet up
    las.write_points(tmp_path / "a.las", UTM[None], {})
    cloud = laspy.read(tmp_path / "a.las")
    cloud.evlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(wkt))
    cloud.write(tmp_path / "a.las")
    las.copy_with_fields(tmp_path / "a.las", tmp_path / "b.laz", {"confidence": np.ones(1, np.float32)})
    header = las.read_header(tmp_path / "b.laz")
    assert header.evlrs[0].string == wkt
    assert crs.metres_per_unit(tmp_path / "b.laz", header) == (1, 0.3048)


def test_degrees_are_refused(tmp_path):
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(pyproj.CRS(4326).to_wkt()))
    with pytest.raises(InputError, match="Reproject"):
        crs.metres_per_unit(tmp_path / "a.las", header)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.6])
def test_a_truncated_file_is_named_and_leaves_no_output(tmp_path, suffix, kept):
    path = tmp_path / f"cut{suffix}"
    old_format_file(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=r"cut\.la. is truncated"):
        las.copy_with_fields(path, tmp_path / "out.laz", {})
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("upgrade", [False, True])
@pytest.mark.parametrize(
    ("pattern", "unit"), [("autzen*", 0.3048), ("file_with*", 1200 / 3937), ("870000*", 1), ("St_Barth*", None)]
)
def test_real_surveys_keep_attributes_and_coordinate_system(shared_data, tmp_path, pattern, unit, upgrade):
    (source,) = (shared_data / "lidar/las").glob(pattern)
    before = laspy.read(source)
    las.copy_with_fields(source, tmp_path / "b.laz", {"score": np.arange(len(before), dtype=np.float32)}, upgrade)
    after = laspy.read(tmp_path / "b.laz")
    for name in set(before.point_format.dimension_names) - {"scan_angle_rank"}:
        assert np.array_equal(after[name], before[name], equal_nan=True), name
    assert np.array_equal(after.xyz, before.xyz)
    assert after["score"][-1] == len(before) - 1

    def projection(cloud):
        return [record.record_data_bytes() for record in cloud.vlrs if record.user_id == "LASF_Projection"]

    assert projection(after) == projection(before)
    assert crs.metres_per_unit(source, after.header) == (pytest.approx((unit, unit)) if unit else None)


def test_birds_eye_shows_the_highest_point_with_north_up():
    ground = np.array([(x, y, 0.0) for x in range(50) for y in range(50)])
    roof = ground[(ground[:, 0] < 25) & (ground[:, 1] >= 25)] + [0, 0, 5]
    xyz = np.concatenate([roof, ground, [[np.nan, 0, 0]]]) + UTM
    labels = np.concatenate([np.ones(len(roof)), np.where(ground[:, 0] < 40, 0, 255), [0]])
    colours = np.array([(0, 200, 0), (200, 0, 0)], np.uint8)
    picture = birds_eye(xyz, {"truth": labels}, ["ground", "roof"], colours, size=100, dot=3)
    seen = [picture.getpixel(at) for at in [(25, 49), (25, 99), (60, 49), (90, 49)]]
    assert seen == [(200, 0, 0), (0, 200, 0), (0, 200, 0), UNLABELLED]
    assert birds_eye(np.zeros((0, 3)), {"": np.zeros(0)}, ["a"], colours).getpixel((50, 50)) == BACKGROUND
