import struct
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from data.fusion import colmap
from data.fusion.cameras import Camera, Lens
from data.fusion.metashape import read_calibration
from data.fusion.omega_phi_kappa import read_pose_table
from engines.errors import InputError
from tests.fusion.builders import LENS


def tracks(folder):
    """What fusion skips of a model: its points' ids, and each photo's keypoints."""
    keypoint, ids, keypoints = np.dtype([("u", "<f8"), ("v", "<f8"), ("point_id", "<i8")]), [], []
    if (folder / "images.txt").exists():
        lines = [line for line in (folder / "images.txt").read_text().splitlines() if not line.startswith("#")]
        triples = [np.array(line.split(), float).reshape(-1, 3).T for line in lines[1::2]]
        return np.loadtxt(folder / "points3D.txt", int, usecols=0), [np.rec.fromarrays(t, keypoint) for t in triples]
    points, at = (folder / "points3D.bin").read_bytes(), 8
    while at < len(points):
        point_id, track_length = struct.unpack_from("<q35xQ", points, at)
        ids.append(point_id)
        at += 51 + 8 * track_length
    images, at = (folder / "images.bin").read_bytes(), 8
    while at < len(images):
        at = images.index(0, at + 64) + 9
        keypoints.append(np.frombuffer(images, keypoint, struct.unpack_from("<Q", images, at - 8)[0], at))
        at += keypoints[-1].nbytes
    return ids, keypoints


@pytest.mark.parametrize(
    ("model", "images", "observations", "error"),
    [("lund/sparse", 27, 5384, 0.6381), ("maupertuis/reconstruction", 4, 3355, 0.3465)],
)
def test_real_reconstructions_give_colmaps_reprojection_error(shared_data, model, images, observations, error):
    folder = shared_data / "fusion" / model
    ids, keypoints = tracks(folder)
    position, errors = dict(zip(ids, colmap.read_points(colmap.model_file(folder, "points3D"))[0], strict=True)), []
    for camera, found in zip(colmap.read_cameras(folder), keypoints, strict=True):
        seen = found[found["point_id"] >= 0]
        u, v = camera.pixels(np.array([position[point] for point in seen["point_id"]]))
        errors.append(np.hypot(u - seen["u"], v - seen["v"]))
    assert (len(errors), sum(map(len, errors))) == (images, observations)
    assert np.concatenate(errors).mean() == pytest.approx(error, abs=5e-5)


def write_model(folder, binary, model, model_id, parameters):
    if binary:
        lens = struct.pack(f"<QIIQQ{len(parameters)}d", 1, 7, model_id, 200, 100, *parameters)
        (folder / "cameras.bin").write_bytes(lens)
        pose = struct.pack("<QI7dI", 1, 1, 1, 0, 0, 0, 0, 0, 1, 7)
        (folder / "images.bin").write_bytes(pose + b"my photo.jpg\0" + struct.pack("<Q", 0))
    else:
        (folder / "cameras.txt").write_text(f"# lenses\n7 {model} 200 100 {' '.join(map(str, parameters))}\n")
        (folder / "images.txt").write_text("# poses\n1 1 0 0 0 0 0 1 7 my photo.jpg\n\n")


# The ray (0.3, 0.4) has s = 0.25.
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(
    ("model", "model_id", "parameters", "pixel"),
    [
        ("SIMPLE_PINHOLE", 0, [100, 90, 40], (120, 80)),
        ("PINHOLE", 1, [100, 50, 90, 40], (120, 60)),
        ("SIMPLE_RADIAL", 2, [100, 90, 40, 0.2], (121.5, 82)),
        ("RADIAL", 3, [100, 90, 40, 0.2, 0.16], (121.8, 82.4)),
        ("OPENCV", 4, [100, 50, 90, 40, 0.2, 0.16, 0.01, 0.02], (121.8 + 0.24 + 0.86, 61.2 + 0.24 + 0.285)),
        (
            "FULL_OPENCV",
            6,
            [100, 50, 90, 40, 0.2, 0.16, 0.01, 0.02, 0.64, 0.4, 0.8, 3.2],
            (90 + 30 * 1.07 / 1.2 + 0.24 + 0.86, 40 + 20 * 1.07 / 1.2 + 0.24 + 0.285),
        ),
    ],
)
def test_colmap_models_match_worked_examples(tmp_path, binary, model, model_id, parameters, pixel):
    write_model(tmp_path, binary, model, model_id, parameters)
    (camera,) = colmap.read_cameras(tmp_path)
    hit = camera.project(np.array([[0.6, 0.8, 1.0], [-0.6, -0.8, -3.0]]))
    assert (camera.name, hit.rows.tolist()) == ("my photo.jpg", [0])
    assert (hit.u[0], hit.v[0]) == pytest.approx(pixel)


@pytest.mark.parametrize("binary", [False, True])
def test_unsupported_and_damaged_colmap_models_are_named(tmp_path, binary):
    write_model(tmp_path, binary, "OPENCV_FISHEYE", 5, [1] * 8)
    with pytest.raises(InputError, match=r"OPENCV_FISHEYE.*image_undistorter"):
        list(colmap.read_cameras(tmp_path))
    write_model(tmp_path, binary, "PINHOLE", 1, [1] * 4)
    images = colmap.model_file(tmp_path, "images")
    images.write_bytes(images.read_bytes()[:20])
    with pytest.raises(InputError, match=f"{images.name} is truncated"):
        list(colmap.read_cameras(tmp_path))


def test_distortion_does_not_fold_outside_points_into_the_frame():
    camera = Camera("a", Lens(100, 100, 100, 100, 50, 50, k1=-0.2), np.eye(3), np.zeros(3))
    points = np.array([[0.3, 0, 1], [2.2, 0, 1]])
    assert 0 < camera.pixels(points)[0][1] < 100
    assert camera.project(points).rows.tolist() == [0]


@pytest.mark.parametrize("seed", range(20))
def test_the_radius_limit_and_culling_lose_no_point_in_view(seed):
    rng = np.random.default_rng(seed)
    lens = Lens(120, 80, *rng.uniform([60, 60, 50, 30], [150, 150, 70, 50]), *rng.normal(0, [0.2, 0.05, 0.003, 0.003]))
    lens = replace(lens, d1=rng.normal(0, 0.2) * (seed % 2))
    camera, xyz = (
        Camera("a", lens, Rotation.random(rng=rng).as_matrix(), rng.normal(size=3)),
        rng.normal(0, 5, (4000, 3)),
    )
    radii = np.linspace(0, 3, 30001)
    landing = radii * (1 + lens.k1 * radii**2 + lens.k2 * radii**4) / (1 + lens.d1 * radii**2)
    falls = np.flatnonzero((np.diff(landing) <= 0) | (1 + lens.d1 * radii[1:] ** 2 <= 0))
    (x, y, z), (u, v) = camera.to_camera_frame(xyz), camera.pixels(xyz)
    in_view = (np.hypot(x, y) < z * radii[min(falls, default=-1)]) & (u >= 0) & (u < 120) & (v >= 0) & (v < 80)
    assert camera.project(xyz).rows.tolist() == np.flatnonzero(in_view).tolist()
    offsets = rng.normal(size=(in_view.sum(), 3))
    assert camera.may_see(xyz[in_view] + offsets, np.linalg.norm(offsets, axis=1)).all()


def calibration(folder, terms):
    path = folder / "lens.xml"
    path.write_text(f'<?xml version="1.0"?><calibration><width>200</width><height>100</height>{terms}</calibration>')
    return path


def test_metashape_calibration_follows_its_own_formula(tmp_path):
    terms = {"f": 90, "cx": 3, "cy": -2, "b1": 1.5, "b2": 0.7, "k1": 0.1, "k2": -0.05, "k3": 0.02, "k4": 0.01}
    terms |= {"p1": 0.004, "p2": -0.009}
    lens = read_calibration(calibration(tmp_path, "".join(f"<{k}>{v}</{k}>" for k, v in terms.items())))
    x, y, s = 0.3, 0.4, 0.25
    radial = 1 + 0.1 * s - 0.05 * s**2 + 0.02 * s**3 + 0.01 * s**4
    bent_x = x * radial + terms["p1"] * (s + 2 * x * x) + 2 * terms["p2"] * x * y
    bent_y = y * radial + terms["p2"] * (s + 2 * y * y) + 2 * terms["p1"] * x * y
    assert lens.to_pixels(x, y) == pytest.approx((103 + bent_x * 91.5 + bent_y * 0.7, 48 + bent_y * 90))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("<f>9</f><p3>0.1</p3>", "term p3"),
        ("<projection>fisheye</projection>", "fisheye"),
        ("", "<f>"),
        ("<", "not XML"),
    ],
)
def test_unusable_calibrations_are_named(tmp_path, terms, message):
    with pytest.raises(InputError, match=message):
        read_calibration(calibration(tmp_path, terms))


def pose_matrix():
    (co, cp, ck), (so, sp, sk) = (f(np.radians([10.5, -20.25, 130.0])) for f in (np.cos, np.sin))
    rx = np.array([[1, 0, 0], [0, co, -so], [0, so, co]])
    ry = np.array([[cp, 0, sp], [0, 1, 0], [-sp, 0, cp]])
    rz = np.array([[ck, -sk, 0], [sk, ck, 0], [0, 0, 1]])
    return (rx @ ry @ rz).T


PLACE = "é1 2600000.125 5200000.5 410.75"
ROW = f"{PLACE} 10.5 -20.25 130.0"
IN_RADIANS = " ".join([PLACE, *map(str, np.radians([10.5, -20.25, 130]))])
CSV = "Label,X,Y,Z,Omega,Phi,Kappa\n" + ROW.replace(" ", ",")
TABLES = {
    "plain": ROW.encode(),
    "metashape": f"# Cameras (1)\n# PhotoID, X, Y, Z, Omega, Phi, Kappa, r11, r12, r13, r21, r22, r23, r31, r32, r33\n"
    f"{ROW} {' '.join(map(str, pose_matrix().ravel()))}\n".replace(ROW, ROW.replace(" ", "\t")).encode(),
    "csv": CSV.encode(),
    "total row": f"{CSV}\nunaligned,,,,,,\nTotal,2600000.125,5200000.5,410.75,,,".encode(),
    "single quotes": ("'filename' 'x' 'y' 'z' 'omega' 'phi' 'kappa'\n" + ROW.replace("é1", "'é1'")).encode(),
    "excel": ("sep=;\r\nFlight 3\r\n" + CSV.replace(",", ";").replace(".", ",") + "\r\n;;;;;;\r\n").encode("cp1252"),
    "grouped digits": "é1;2.600.000,125;5'200'000.5;410,75;10,5;-20,25;130".encode(),
    "radians": f"id x y z omega[rad] phi[rad] kappa[rad]\n{IN_RADIANS}".encode(),
    "gon": f"id x y z omega_gon phi_gon kappa_gon\n{PLACE} {10.5 / 0.9} {-20.25 / 0.9} {130 / 0.9}".encode(),
    "utf-16": CSV.replace(",", "\t").encode("utf-16"),
    "decimal commas": ROW.replace(".", ",").encode("utf-8-sig"),
    "reordered": b'id,Kappa (deg),Phi (deg),Omega (deg),Northing,Easting,Altitude [m],"File name",note\n'
    + '7,130,-20.25,10.5,5200000.5,2600000.125,410.75,"é1","a, b"'.encode(),
}


@pytest.mark.parametrize("form", TABLES)
def test_pose_tables_as_people_save_them(tmp_path, form):
    (tmp_path / "poses.txt").write_bytes(TABLES[form])
    (camera,), warnings = read_pose_table(tmp_path / "poses.txt", lambda _: LENS)
    assert (camera.name, camera.centre.tolist(), warnings) == ("é1", [2600000.125, 5200000.5, 410.75], [])
    np.testing.assert_allclose(camera.rotation, np.diag([1, -1, -1]) @ pose_matrix(), atol=1e-12)


@pytest.mark.parametrize(
    ("text", "is_doubtful"),
    [
        (IN_RADIANS, True),
        (f"id x y z omega phi kappa\n{IN_RADIANS}", True),
        (f"id x y z omega[°] phi[°] kappa[°]\n{IN_RADIANS}", False),
        (f"{IN_RADIANS}\nb 1 2 3 0 0 359.5", False),
        ("a 1 2 3 0 0 0", False),
    ],
)
def test_angles_that_may_be_radians_get_a_warning(tmp_path, text, is_doubtful):
    (tmp_path / "poses.txt").write_text(text, encoding="utf-8")
    warnings = read_pose_table(tmp_path / "poses.txt", lambda _: LENS)[1]
    assert ["is over 2.27, so they may be radians" in warning for warning in warnings] == [True] * is_doubtful


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 1 2 3 4 5", r"line 1 \(it has 6 values"),
        ("a 1 2 3 4 5 nan", "'nan' is not a number"),
        (f"{ROW}\n{ROW}", "line 2: é1 has a second pose"),
        (f"{ROW} 1 0 0 0 1 0 0 0 1", "r11 to r33"),
        ("name,x,y,z,yaw,pitch,roll", "yaw, pitch and roll"),
        ("name,x,y,z,omega[grad],phi[grad],kappa[grad]", r"omega\[gon\]"),
        ("name,longitude,latitude,z,omega,phi,kappa", "lacks x, y"),
        (",1,2,3,4,5,6", "names no photo"),
        ("a,1,2,3,4,5", "it has 6 values"),
        ("# nothing", "no poses"),
    ],
)
def test_unusable_pose_tables_are_named(tmp_path, text, message):
    (tmp_path / "poses.txt").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_pose_table(tmp_path / "poses.txt", lambda _: LENS)
