import os
import struct

import laspy
import numpy as np
import pyproj
import pytest

from data.formats import las
from data.formats.isolation import isolated
from data.formats.metric_frames import metric_frame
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
    assert metric_frame(tmp_path / "b.laz", header).units.tolist() == [1, 1, 0.3048]


@pytest.mark.parametrize("version", [0, 1])
def test_a_version_that_laspy_cannot_write_is_copied_as_a_later_one(tmp_path, version):
    before = old_format_file(path := tmp_path / "old.las")
    path.write_bytes(patched(path.read_bytes(), 25, "B", version))
    las.copy_with_fields(path, tmp_path / "new.las", {})
    after = laspy.read(tmp_path / "new.las")
    assert after.header.version == "1.2" and np.array_equal(after.points.array, before.points.array)


def patched(content, place, layout, value):
    content = bytearray(content)
    struct.pack_into(f"<{layout}", content, place, value)
    return content


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(
    ("place", "layout"),
    [(96, "I"), (100, "I"), (243, "I"), (247, "Q"), (-41, "Q")],
    ids=["start of the points", "records", "extended records", "points", "a record's length"],
)
def test_a_header_that_claims_billions_is_refused_unread(tmp_path, suffix, place, layout):
    cloud = laspy.create(point_format=6)
    cloud.xyz, cloud.evlrs = np.ones((1, 3)), laspy.vlrs.vlrlist.VLRList([laspy.VLR("a", 1, "", b"x")])
    cloud.write(path := tmp_path / f"a{suffix}")
    path.write_bytes(patched(path.read_bytes(), place, layout, 4_000_000_000))
    with pytest.raises(InputError, match=r"a\.la. is truncated"):
        las.read_header(path)


@pytest.mark.parametrize("point_format", [3, 7])
def test_no_damaged_byte_of_a_laz_file_takes_down_more_than_that_file(tmp_path, point_format):
    """Read in this process, the first makes the library panic, and the others abort it or exhaust its memory."""
    cloud = laspy.create(point_format=point_format)
    cloud.xyz = np.random.default_rng(0).uniform(0, 100, (300, 3))
    cloud.write(good := tmp_path / "good.laz")
    content, start = good.read_bytes(), las.read_header(good).offset_to_point_data
    (table,) = struct.unpack_from("<q", content, start)
    scheme = content.index(b"laszip encoded") + 52
    for place, layout, value in [(scheme + 12, "I", 0), (scheme + 15, "B", 254), (table + 7, "B", 255)]:
        (tmp_path / "bad.laz").write_bytes(patched(content, place, layout, value))
        try:
            (chunk,) = las.read_chunks(tmp_path / "bad.laz")
        except InputError as error:
            assert "bad.laz is truncated, damaged" in str(error)
        else:  # the points themselves are whole
            assert np.array_equal(chunk.array, cloud.points.array)
        assert np.array_equal(next(las.read_chunks(good, 100)).array, cloud.points.array[:100])


def test_a_reader_that_crashes_fails_alone_and_readers_may_interleave():
    with pytest.raises(ValueError, match="crashed"):
        list(isolated(os.abort))
    pairs = zip(isolated(iter, range(3)), isolated(iter, "abc"), strict=True)
    assert list(pairs) == [(0, "a"), (1, "b"), (2, "c")]


def test_laz_from_before_chunks_is_read(shared_data, tmp_path):
    source = shared_data / "foreign_clouds/laszip_1_2.laz"
    las.copy_with_fields(source, tmp_path / "b.laz", {})
    header, copy = las.read_header(source), laspy.read(tmp_path / "b.laz")
    assert len(copy) == 1065
    assert [*copy.xyz.min(0), *copy.xyz.max(0)] == pytest.approx([*header.mins, *header.maxs], abs=0.006)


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
    frame = metric_frame(source, after.header)
    assert (frame.units.tolist(), frame.is_stated) == (pytest.approx([unit or 1] * 3), unit is not None)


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
