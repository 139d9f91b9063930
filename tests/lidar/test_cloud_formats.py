"""Coordinate systems, the records that a copy must keep, and PLY, PCD and E57."""

import json
import shutil
import struct
import subprocess

import laspy
import numpy as np
import plyfile
import pye57
import pypcd4
import pyproj
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct
from pye57 import libe57
from scipy.spatial.transform import Rotation

from data.formats import las
from data.formats.clouds import read_points
from data.formats.crs import read_crs
from data.formats.las_fields import as_las_fields
from data.formats.metric_frames import metric_frame
from engines.errors import InputError

US_FOOT = 1200 / 3937
XYZ = np.array([[1.5, 2, 3], [40, 50.25, 6], [7, 8, 9.125]])


def with_keys(path, keys, xyz=XYZ, scales=(0.001,) * 3):
    header = laspy.LasHeader(version="1.2", point_format=3)
    header.scales, header.offsets = np.array(scales), np.floor(xyz.min(axis=0))
    if keys:
        record = GeoKeyDirectoryVlr()
        record.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in keys.items()]
        record.geo_keys_header.number_of_keys = len(keys)
        header.vlrs.append(record)
    cloud = laspy.LasData(header)
    cloud.xyz = xyz
    cloud.write(path)
    return path


@pytest.mark.parametrize(
    ("keys", "units"),
    [
        ({1024: 1, 3072: 2263}, (US_FOOT, US_FOOT)),
        ({3072: 2992}, (0.3048, 0.3048)),
        ({1024: 1, 2048: 4269, 3072: 26910, 4096: 6360}, (1, US_FOOT)),
        ({1024: 1, 3072: 2263, 4096: 5703}, (US_FOOT, 1)),
        ({1024: 1, 3072: 2263, 4096: 5703, 4099: 9003}, (US_FOOT, US_FOOT)),
        ({1024: 1, 3072: 26910, 4099: 9002}, (1, 0.3048)),
        ({1024: 1, 3072: 32118, 3076: 9003}, (US_FOOT, US_FOOT)),
        ({1024: 1, 2048: 4269, 3072: 32767, 3076: 9002}, (0.3048, 0.3048)),
        ({}, None),
    ],
)
def test_units_come_from_epsg_codes_and_survive_an_upgrade(tmp_path, keys, units):
    source = with_keys(tmp_path / "a.las", keys)
    las.copy_with_fields(source, tmp_path / "b.laz", {}, upgrade=True)
    for path in (source, tmp_path / "b.laz"):
        frame = metric_frame(path, las.read_header(path))
        assert (frame.units[1:], frame.is_stated) == (pytest.approx(units or (1, 1), rel=1e-9), units is not None)


IN_UTM = XYZ + np.array([570_000, 4_826_000, 0])  # zone 31 north


@pytest.mark.parametrize(
    ("code", "keys"),
    [
        (4326, {2048: 4326}),
        (4326, {1024: 2}),
        (4326, {}),
        (4258, {1024: 2, 2048: 4258, 4099: 9002}),
        (4978, {1024: 3, 2048: 4978}),
        (4978, {}),
        (3857, {1024: 1, 3072: 3857}),
    ],
)
def test_degrees_earth_centred_and_mercator_coordinates_are_worked_on_in_utm(tmp_path, code, keys):
    to_file = pyproj.Transformer.from_crs(pyproj.CRS(32631).to_3d(), pyproj.CRS(code).to_3d(), always_xy=True)
    xyz = np.column_stack(to_file.transform(*IN_UTM.T)) / [1, 1, 0.3048 if 4099 in keys else 1]
    path = with_keys(tmp_path / "a.las", keys, xyz, (1e-9, 1e-9, 1e-3) if abs(xyz[0, 0]) < 360 else (1e-3,) * 3)
    header, stored = las.read_header(path), laspy.read(path).xyz
    frame = metric_frame(path, header)
    assert frame.is_reprojected and frame.crs.utm_zone == "31N"
    np.testing.assert_allclose(frame.to_metres(stored), IN_UTM, rtol=0, atol=0.002)
    np.testing.assert_allclose(frame.from_metres(frame.to_metres(stored)), stored, rtol=1e-10)
    low, high = frame.bounds(header.mins, header.maxs)
    assert (low <= IN_UTM.min(0) + 0.002).all() and (high >= IN_UTM.max(0) - 0.002).all()


@pytest.mark.parametrize(("keys", "north"), [({}, 6_330_000), ({1024: 2}, 4_826_000)])
def test_map_coordinates_are_not_taken_for_anything_else(tmp_path, keys, north):
    """The first are as far from zero as the Earth's surface is, and the second are mislabelled as degrees."""
    path = with_keys(tmp_path / "a.las", keys, XYZ + np.array([770_000, north, 0]))
    frame = metric_frame(path, las.read_header(path))
    assert not frame.is_reprojected and not frame.is_stated


def test_points_in_degrees_are_written_finely_enough(tmp_path):
    xyz = XYZ / [80_000, 111_000, 1] + [-93.87, 43.59, 0]
    las.write_points(tmp_path / "a.las", xyz, {})
    np.testing.assert_allclose(laspy.read(tmp_path / "a.las").xyz, xyz, rtol=0, atol=1e-9)


def test_an_upgrade_turns_geotiff_keys_into_wkt(tmp_path):
    las.copy_with_fields(with_keys(tmp_path / "a.las", {1024: 1, 3072: 32651}), tmp_path / "b.laz", {}, upgrade=True)
    header = laspy.read(tmp_path / "b.laz").header
    assert header.global_encoding.wkt
    assert [type(record).__name__ for record in header.vlrs] == ["WktCoordinateSystemVlr"]
    assert header.parse_crs().to_epsg() == 32651


def test_a_projection_spelt_out_in_keys_places_points_as_its_wkt_does(shared_data):
    header = las.read_header(shared_data / "lidar/las/autzen_trim.laz")
    from_wkt = read_crs(header)
    header.vlrs = [record for record in header.vlrs if record.record_id != 2112]
    places = [pyproj.Proj(system)(*header.mins[:2], inverse=True) for system in (from_wkt, read_crs(header))]
    assert places[1] == pytest.approx(places[0], abs=1e-8)


def test_extra_fields_keep_their_description_and_new_ones_state_their_range(shared_data, tmp_path):
    source = shared_data / "aerial/awkward/MixedConifer.laz"
    las.copy_with_fields(source, tmp_path / "b.laz", {"added": np.linspace(-2, 7, 37_657, dtype="f4")}, upgrade=True)
    (before,), (after, added) = (
        laspy.read(path).header.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
        for path in (source, tmp_path / "b.laz")
    )
    assert bytes(after) == bytes(before)
    assert (added.min, added.max) == (-2, 7)


def waveforms(path):
    content = path.read_bytes()
    (start,) = struct.unpack_from("<Q", content, 227)
    return content[start : start + 60 + struct.unpack_from("<Q", content, start + 20)[0]]


@pytest.mark.parametrize("upgrade", [False, True])
@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_waveforms_follow_the_points_through_two_copies(shared_data, tmp_path, suffix, upgrade):
    source, first, second = shared_data / "aerial/awkward/waveform_1_3.las", tmp_path / f"a{suffix}", tmp_path / "b.las"
    las.copy_with_fields(source, first, {"added": np.zeros(999, "u1")}, upgrade)
    las.copy_with_fields(first, second, {"more": np.zeros(999, "u1")})
    assert waveforms(first) == waveforms(second) == source.read_bytes()[-160:]
    assert np.array_equal(laspy.read(second).wavepacket_offset, laspy.read(source).wavepacket_offset)
    assert len(laspy.read(second).evlrs or []) == upgrade


def test_external_waveforms_are_copied_under_the_new_name(tmp_path):
    cloud = laspy.LasData(laspy.LasHeader(version="1.3", point_format=4))
    cloud.header.global_encoding.waveform_data_packets_external = True
    cloud.write(tmp_path / "a.las")
    (tmp_path / "a.wdp").write_bytes(b"waves")
    las.copy_with_fields(tmp_path / "a.las", tmp_path / "a.labels.las", {})
    assert (tmp_path / "a.labels.wdp").read_bytes() == b"waves"


@pytest.mark.skipif(not shutil.which("pdal"), reason="needs PDAL's command line, which conda-forge has")
@pytest.mark.parametrize(
    "name", ["val/77055_627760.laz", *(f"awkward/{name}.laz" for name in ("MixedConifer", "Topography", "ign.copc"))]
)
def test_pdal_reads_the_same_system_and_points_from_an_upgraded_copy(shared_data, tmp_path, name):
    source = shared_data / "aerial" / name
    las.copy_with_fields(source, tmp_path / "b.laz", {"score": np.ones(las.read_header(source).point_count)}, True)
    runs = [
        subprocess.run(["pdal", "info", "--summary", path], capture_output=True, text=True, check=True)
        for path in (source, tmp_path / "b.laz")
    ]
    before, after = (json.loads(run.stdout)["summary"] for run in runs)
    assert not runs[1].stderr
    codes = [pyproj.CRS(info["srs"]["horizontal"]).to_epsg() if "srs" in info else None for info in (before, after)]
    assert codes[0] == codes[1]
    assert (codes[0] is None) == ("copc" in name)  # whose WKT record states no system
    assert (after["num_points"], after["bounds"]) == (before["num_points"], pytest.approx(before["bounds"], abs=0.011))
    assert "score" in after["dimensions"]


def write_ply(path, binary):
    rows = np.rec.fromarrays([*XYZ.T, [10, 20, 30]], "f8,f8,f8,u1").astype(">f8,>f8,>f8,u1")
    properties = "".join(f"property double {axis}\n" for axis in "xyz") + "property uchar red\n"
    header = f"ply\nformat {'binary_big_endian' if binary else 'ascii'} 1.0\nelement vertex 3\n{properties}end_header\n"
    text = "".join(" ".join(map(str, row)) + "\n" for row in rows.tolist())
    path.write_bytes(header.encode() + (rows.tobytes() if binary else text.encode()))


def write_pcd(path, binary):
    rows = np.rec.fromarrays([*XYZ.T, [(red << 16) + 77 for red in (10, 20, 30)]], "<f4,<f4,<f4,<u4")
    header = (
        "# .PCD v0.7\nVERSION 0.7\nFIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F U\nCOUNT 1 1 1 1\nWIDTH 3\nHEIGHT 1\n"
        f"VIEWPOINT 0 0 0 1 0 0 0\nPOINTS 3\nDATA {'binary' if binary else 'ascii'}\n"
    )
    text = "".join(" ".join(map(str, row)) + "\n" for row in rows.tolist())
    path.write_bytes(header.encode() + (rows.tobytes() if binary else text.encode()))


def write_e57(path, two_scans):
    """The last scan is stored a quarter turn and 100 m away."""
    with pye57.E57(str(path), "w") as file:
        for rows, posed in [([0], False), ([1, 2], True)] if two_scans else [([0, 1, 2], False)]:
            x, y, z = XYZ[rows].T
            axes = (y, 100 - x, z) if posed else (x, y, z)
            columns = {f"cartesian{axis}": np.array(values) for axis, values in zip("XYZ", axes, strict=True)}
            columns |= {f"color{name}": np.array([10, 20, 30])[rows] for name in ("Red", "Green", "Blue")}
            pose = {"rotation": np.array([1, 0, 0, 1]) / 2**0.5, "translation": np.array([100.0, 0, 0])}
            file.write_scan_raw(columns, **pose if posed else {})


@pytest.mark.parametrize("variant", [False, True])
@pytest.mark.parametrize(("suffix", "write"), [(".ply", write_ply), (".PCD", write_pcd), (".e57", write_e57)])
def test_other_formats_are_read_and_damage_is_named(tmp_path, suffix, write, variant):
    path = tmp_path / f"a{suffix}"
    write(path, variant)
    points = read_points(path)
    assert np.allclose(points.xyz, XYZ)
    assert points.fields["red"].tolist() == [10, 20, 30]
    with pytest.raises(InputError, match="the limit is 2"):
        read_points(path, max_points=2)
    del points
    for content in (path.read_bytes()[:-20], b"\xff not a cloud", b""):
        path.write_bytes(content)
        with pytest.raises(InputError, match=rf"a\{suffix} is truncated"):
            read_points(path)
        assert path.read_bytes() == content


ROWS = "1.5 2 3\n40 50.25 6\n7 8 9.125\n"
PLY = "ply\nformat ascii 1.0\nelement vertex 3\nproperty float x\nproperty float y\nproperty float z\nend_header\n"
PCD = "VERSION 0.7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH 3\nHEIGHT 1\nPOINTS 3\nDATA ascii\n"
SAVED = {
    "spaces at the ends of lines.ply": (PLY + ROWS).replace("\n", " \n"),
    "windows.ply": "\ufeff" + (PLY + ROWS).replace("\n", "\r\n"),
    "old mac.ply": (PLY + ROWS).replace("\n", "\r"),
    "capitals.ply": PLY.replace(" x", " X").replace(" y", " Y").replace(" z", " Z") + ROWS,
    "comments.ply": PLY.replace("element", "comment Zürich, end_header\n\nobj_info a\nelement") + ROWS + "\n\n",
    "version 5.pcd": "# .PCD v.5\n" + PCD.replace("0.7", ".5") + ROWS,
    "first version.pcd": "COLUMNS x y z\nPOINTS 3\nDATA ascii\n" + ROWS,
    "no count of points.pcd": PCD.replace("POINTS 3\n", "") + ROWS,
    "other case.pcd": PCD.replace("x y z", "X Y Z").replace("F F F", "f f f") + ROWS,
    "tabs.pcd": (PCD + ROWS).replace(" ", "\t"),
    "commas.pcd": PCD + ROWS.replace(" ", ","),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_clouds_as_other_programs_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert read_points(tmp_path / name).xyz.tolist() == XYZ.tolist()


def test_text_keeps_the_digits_that_its_declared_floats_would_lose(tmp_path):
    (tmp_path / "a.pcd").write_text(PCD + ROWS.replace("50.25", "4320978.61"))
    assert read_points(tmp_path / "a.pcd").xyz[1, 1] == 4320978.61


CLAIMS = {
    "points.ply": PLY.replace("vertex 3", "vertex 3000000000") + ROWS,
    "faces.ply": PLY.replace("end_", "element face 100000000\nproperty list uchar int corners\nend_") + ROWS,
    "points.pcd": PCD.replace(" 3\n", " 3000000000\n").replace("ascii", "binary") + ROWS,
    "values.pcd": PCD.replace("1 1 1", "1 1 100000000") + ROWS,
    "compressed.pcd": PCD.replace("ascii", "binary_compressed") + "\1\0\0\0\x7f\x7f\x7f\x7f\0",
    "decimal commas.pcd": PCD + ROWS.replace(".", ","),
}


@pytest.mark.parametrize("name", CLAIMS)
def test_a_header_that_does_not_fit_its_table_is_refused(tmp_path, name):
    (tmp_path / name).write_text(CLAIMS[name])
    with pytest.raises(InputError, match=f"{name} is truncated, damaged"):
        read_points(tmp_path / name)


def random_table(seed, kinds):
    rng = np.random.default_rng(seed)
    names, count = ["x", "y", "z", *(f"field_{index}" for index in range(len(kinds)))], rng.integers(1, 30)
    columns = [(rng.integers(0, 8000, count) / 64).astype(kind) for kind in ("f4", "f8", "f4", *kinds)]
    return dict(zip(names, columns, strict=True))


def assert_reads_as(path, table):
    xyz, fields = read_points(path)
    assert np.array_equal(xyz.T, [table[axis] for axis in "xyz"])
    expected = {name: (values.dtype.name, values.tolist()) for name, values in table.items() if name not in "xyz"}
    assert {name: (values.dtype.name, values.tolist()) for name, values in fields.items()} == expected


KINDS = st.lists(st.sampled_from(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"]), max_size=4)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 999), KINDS, st.sampled_from(["text", "<", ">"]), st.booleans(), st.booleans())
def test_what_plyfile_writes_is_read(tmp_path_factory, seed, kinds, form, has_lists, faces_first):
    table = random_table(seed, kinds)
    layout = [(name, values.dtype) for name, values in table.items()]
    vertices = np.zeros(len(table["x"]), layout[:2] + [("views", "O")] * has_lists + layout[2:])
    for name, values in table.items():
        vertices[name] = values
    for row in range(len(vertices) * has_lists):
        vertices["views"][row] = np.arange(row % 3)
    faces = np.array([(np.arange(3),), (np.arange(4),)], [("corners", "O")])
    elements = [plyfile.PlyElement.describe(vertices, "vertex"), plyfile.PlyElement.describe(faces, "face")]
    path = tmp_path_factory.getbasetemp() / "written.ply"
    # plyfile writes the numbers beside a list in the machine's byte order, whatever its header says.
    order = ">" if form == ">" and not has_lists else "<"
    plyfile.PlyData(elements[:: -1 if faces_first else 1], form == "text", order).write(path)
    assert_reads_as(path, table)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 999), KINDS, st.sampled_from(["ascii", "binary", "binary_compressed"]))
def test_what_pypcd4_writes_is_read(tmp_path_factory, seed, kinds, encoding):
    table = {name: np.repeat(values, 8) for name, values in random_table(seed, kinds).items()}  # so that it compresses
    cloud = pypcd4.PointCloud.from_points(list(table.values()), list(table), [v.dtype.type for v in table.values()])
    cloud.save(path := tmp_path_factory.getbasetemp() / "written.pcd", pypcd4.Encoding(encoding))
    assert_reads_as(path, table)


def test_compressed_colours_are_those_that_pypcd4_reads(shared_data):
    path = shared_data / "foreign_clouds/pcl_compressed_colour.pcd"
    rows, (xyz, fields) = pypcd4.PointCloud.from_path(path).pc_data, read_points(path)
    assert np.array_equal(xyz[:, 2], rows["z"])
    assert np.array_equal(np.column_stack(list(fields.values())), pypcd4.PointCloud.decode_rgb(rows["rgba"].copy()))


@pytest.mark.parametrize(("rotation", "translation"), [("wxyz", "xyz"), ("xyzw", "zyx"), ("", "yxz"), ("zwyx", "")])
def test_an_e57_pose_is_read_by_name(tmp_path, rotation, translation):
    turn, shift = (
        Rotation.from_rotvec([0.3, -1, 2] if rotation else [0, 0, 0]),
        np.array([10, 20, 30]) * bool(translation),
    )
    stated = {
        "rotation": dict(zip("xyzw", turn.as_quat(), strict=True)),
        "translation": dict(zip("xyz", shift, strict=True)),
    }
    columns = {f"cartesian{axis}": values.copy() for axis, values in zip("XYZ", XYZ.T, strict=True)}
    columns["las:classification"] = np.array([2.0, 6, 9])
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        image = file.image_file
        image.extensionsAdd("las", "urn:las")
        scan, pose, prototype = (libe57.StructureNode(image) for _ in range(3))
        for part, order in {"rotation": rotation, "translation": translation}.items():
            node = libe57.StructureNode(image)
            for name in order:
                node.set(name, libe57.FloatNode(image, float(stated[part][name])))
            if order:
                pose.set(part, node)
        buffers = libe57.VectorSourceDestBuffer()
        for name, values in columns.items():
            prototype.set(name, libe57.FloatNode(image, 0.0))
            buffers.append(libe57.SourceDestBuffer(image, name, values, 3, True, True))
        points = libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True))
        scan.set("pose", pose)
        scan.set("points", points)
        file.data3d.append(scan)
        writer = points.writer(buffers)
        writer.write(3)
        writer.close()
    xyz, fields = read_points(tmp_path / "a.e57")
    np.testing.assert_allclose(xyz, turn.apply(XYZ) + shift, atol=1e-12)
    assert fields["classification"].tolist() == [2, 6, 9]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("las2e57.e57", 153), ("scaled_integers.e57", 30_571), ("two_scans.e57", 6), ("pcl_version_5.pcd", 397),
        ("pdal_tabs.pcd", 10), ("pdal_upper_case.pcd", 1065), ("pdal_trailing_space.ply", 3),
    ],
)  # fmt: skip
def test_other_programs_clouds_become_las(shared_data, tmp_path, name, count):
    xyz, columns = read_points(shared_data / "foreign_clouds" / name)
    las.write_points(tmp_path / "a.las", xyz, as_las_fields(columns))
    cloud = laspy.read(tmp_path / "a.las")
    assert len(cloud) == count and np.abs(cloud.xyz - xyz).max() < 0.00051
    assert np.array_equal(cloud.classification, columns.get("Classification", np.zeros(count)))
