"""Coordinate systems, the records that a copy must keep, and PLY, PCD and E57."""

import json
import shutil
import struct
import subprocess

import laspy
import numpy as np
import pye57
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct

from data.formats import crs, las
from data.formats.clouds import read_points
from data.formats.crs import read_crs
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
        assert crs.metres_per_unit(path, las.read_header(path)) == (pytest.approx(units, rel=1e-9) if units else None)


@pytest.mark.parametrize("keys", [{2048: 4326}, {1024: 2}, {}])
def test_degrees_are_refused_with_or_without_a_system(tmp_path, keys):
    path = with_keys(tmp_path / "a.las", keys, XYZ / [80_000, 111_000, 1] + [3.87, 43.59, 0], (1e-8, 1e-8, 1e-3))
    with pytest.raises(InputError, match=r"degrees.*Reproject"):
        crs.metres_per_unit(path, las.read_header(path))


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
