"""Drone projects as their programs write them, each against a plain statement of where a point must land."""

import json
import re
import shutil
from dataclasses import replace

import laspy
import numpy as np
import plyfile
import pytest
from PIL import ExifTags, Image, ImageOps
from pyproj import CRS, Transformer
from scipy.spatial.transform import Rotation

from data.fusion import colmap, synthetic
from data.fusion.cameras import Lens
from data.fusion.georeference import moved
from data.fusion.metashape import write_calibration
from data.fusion.omega_phi_kappa import write_poses
from data.fusion.options import PrepareOptions
from data.fusion.scene_cloud import SceneCloud
from data.fusion.scenes import open_scene
from engines.errors import InputError
from tests.fusion.builders import field_scene, infer

ZONE, ORIGIN = 32651, np.array([292632.0, 2731169.0, 0])  # 2° from the zone's meridian: grid north is 0.85° off
LATITUDE, LONGITUDE = Transformer.from_crs(ZONE, 4326).transform(*ORIGIN[:2])
LENS = Lens(120, 80, 84.0, 90.0, 61.2, 37.6, k1=-0.2, k2=0.08, p1=0.004, p2=-0.002, k3=-0.02)
BROWN = {"projection_type": "brown", "width": 120, "height": 80, "focal_x": 0.7, "focal_y": 0.75, "c_x": 0.01}
BROWN |= {"c_y": -0.02, "k1": -0.2, "k2": 0.08, "p1": 0.004, "p2": -0.002, "k3": -0.02}
CAMERAS = [
    synthetic.look_at(f"p{index}.jpg", LENS, ORIGIN + np.array([*xy, 180]), ORIGIN + np.array([100, -90, 90]))
    for index, xy in enumerate([(60, -120), (140, -70), (90, -40)])
]
POINTS = np.random.default_rng(0).uniform([70, -120, 90], [130, -60, 91], (2000, 3)) + ORIGIN


def write_cloud(path, xyz=POINTS, crs=ZONE):
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.scales, header.offsets = np.array([1e-9 if crs == 4326 else 0.001] * 2 + [0.001]), np.floor(xyz.min(0))
    if crs:
        header.add_crs(CRS(crs))
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = xyz.T
    path.parent.mkdir(exist_ok=True)
    cloud.write(path)


@pytest.fixture
def site(tmp_path):
    """Photos, and score maps so fine that a shift of a pixel changes most labels."""
    rng = np.random.default_rng(0)
    for name in ("images", "scores"):
        (tmp_path / "site" / name).mkdir(parents=True)
    for camera in CAMERAS:
        Image.new("RGB", (120, 80)).save(tmp_path / "site/images" / camera.name)
        np.save(tmp_path / f"site/scores/{camera.name}.npy", rng.dirichlet(np.ones(5), (80, 120)).transpose(2, 0, 1))
    return tmp_path / "site"


def placed_cameras(site, **options):
    scene = open_scene(site, PrepareOptions(**options))
    cloud = SceneCloud(scene.clouds, PrepareOptions())
    return [photo.camera for photo in scene.placed_photos(cloud.frame, cloud.middle)]


def reframed(camera, to_frame):
    """The camera's rotation and centre, where `to_frame` maps (N, 3) UTM points to a Cartesian frame."""
    centre, *tips = to_frame(camera.centre + np.vstack([np.zeros(3), camera.rotation]))
    return Rotation.from_matrix(np.array(tips) - centre).as_matrix(), centre


def to_earth(xyz):
    return np.column_stack(Transformer.from_crs(CRS(ZONE).to_3d(), 4978).transform(*xyz.T))


def to_topocentric(xyz):
    step = f"+proj=topocentric +ellps=WGS84 +lat_0={LATITUDE} +lon_0={LONGITUDE} +h_0=0"
    return np.column_stack(Transformer.from_pipeline(step).transform(*to_earth(xyz).T))


def write_reconstruction(path, to_frame=lambda xyz: xyz - ORIGIN, lens=BROWN):
    poses = {camera.name: reframed(camera, to_frame) for camera in CAMERAS}
    shots = {
        name: {"camera": "v2 a", "rotation": [*Rotation.from_matrix(r).as_rotvec()], "translation": [*(-r @ centre)]}
        for name, (r, centre) in poses.items()
    }
    place = {"latitude": LATITUDE, "longitude": LONGITUDE, "altitude": 0}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps([{"cameras": {"v2 a": lens}, "shots": shots, "reference_lla": place}]))


def write_metashape(path, to_frame=to_earth, crs=4326, holder="{}"):
    """With a turned and scaled chunk, a group, and cameras that are unaligned, disabled or in another component."""
    turn, scale, shift = Rotation.from_rotvec([1, 2, 0.5]).as_matrix(), 12.5, to_frame(POINTS[:1])[0]

    def words(values):
        return " ".join(map(str, np.ravel(values)))

    def element(camera, attributes):
        rotation, centre = reframed(camera, to_frame)
        pose = np.column_stack([turn.T @ rotation.T, turn.T @ (centre - shift) / scale])
        return f'<camera sensor_id="1" {attributes}><transform>{words(pose)} 0 0 0 1</transform></camera>'

    cameras = "".join(element(camera, f'component_id="0" label="{camera.name[:2]}"') for camera in CAMERAS)
    cameras += '<camera label="x"/>' + element(CAMERAS[0], 'label="p1" enabled="false"')
    frame = f"<rotation>{words(turn)}</rotation><translation>{words(shift)}</translation><scale>{scale}</scale>"
    frame, wkt = f"<transform>{frame}</transform>", CRS(crs).to_wkt("WKT1_GDAL") if crs else 'LOCAL_CS["Local"]'
    path.write_text(
        '<document><chunk><sensors><sensor id="0" type="fisheye"/><sensor id="1" type="frame">'
        '<resolution width="120" height="80"/><calibration class="initial"><f>50</f></calibration>'
        '<calibration type="frame" class="adjusted"><f>90</f><b1>-6</b1><cx>1.2</cx><cy>-2.4</cy><k1>-0.2</k1>'
        "<k2>0.08</k2><k3>-0.02</k3><p1>-0.002</p1><p2>0.004</p2></calibration></sensor></sensors>"
        f'<components active_id="0"><component id="0">{frame * (holder != "{}")}</component><component id="1"/>'
        f"""</components><cameras><group>{cameras}</group>{element(CAMERAS[0], 'label="p2" component_id="1"')}"""
        f"</cameras>{holder.format(frame)}<reference>{wkt}</reference></chunk></document>"
    )


IN_FEET = "+proj=tmerc +lon_0=121 +k=0.9999 +x_0=250000 +datum=WGS84 +units=ft"
PROJECTS = {
    "OpenDroneMap": lambda site: write_reconstruction(site / "opensfm/reconstruction.json"),
    "OpenDroneMap's file, copied out": lambda site: write_reconstruction(site / "reconstruction.json"),
    "topocentric": lambda site: write_reconstruction(site / "reconstruction.topocentric.json", to_topocentric),
    "early OpenDroneMap": lambda site: [
        write_reconstruction(site / "opensfm/reconstruction.json", to_topocentric),
        (site / "opensfm/geocoords_transformation.txt").touch(),
    ],
    "Metashape": lambda site: write_metashape(site / "cameras.xml"),
    "Metashape, projected, by component": lambda site: write_metashape(site / "a.xml", crs=ZONE, holder=""),
}


@pytest.mark.parametrize("project", PROJECTS)
@pytest.mark.parametrize("crs", [ZONE, None, IN_FEET], ids=["UTM", "no system", "feet"])
def test_a_point_lands_on_its_pixel_whatever_the_systems(site, project, crs):
    xyz = POINTS
    if crs == IN_FEET:
        xyz = np.column_stack([*Transformer.from_crs(ZONE, crs).transform(*POINTS.T[:2]), POINTS[:, 2] / 0.3048])
    write_cloud(site / "cloud.las", xyz, crs)
    PROJECTS[project](site)
    named = "reconstruction.topocentric.json" if project == "topocentric" else None
    for found, camera in zip(placed_cameras(site, cameras=named), CAMERAS, strict=True):
        np.testing.assert_allclose(found.pixels(xyz), camera.pixels(POINTS), atol=0.03)


def to_system(code):
    transformer = Transformer.from_crs(CRS(ZONE).to_3d(), CRS(code).to_3d(), always_xy=True)
    return lambda xyz: np.column_stack(transformer.transform(*xyz.T))


@pytest.mark.parametrize("poses", ["OpenDroneMap", "a table in UTM", "a table like the cloud"])
@pytest.mark.parametrize("crs", [4326, 4978, 3857, "EPSG:32651+8228"], ids=["degrees", "Earth", "Mercator", "feet up"])
def test_a_cloud_that_is_no_plain_map_is_projected_for_the_work(site, poses, crs):
    to_file = to_system(crs) if isinstance(crs, int) else lambda xyz: xyz / [1, 1, 0.3048]
    write_cloud(site / "cloud.las", to_file(POINTS), crs)
    write_calibration(site / "lens.xml", LENS)
    if poses == "OpenDroneMap":
        PROJECTS[poses](site)
    elif poses == "a table in UTM" and isinstance(crs, int):
        write_poses(site / "poses.txt", CAMERAS)
    else:  # whose angles refer to the Earth's axes, to true north, or to the map's
        axes = {4978: to_earth, 4326: to_topocentric, 3857: to_topocentric}.get(crs, lambda xyz: xyz)
        stored = [replace(c, rotation=reframed(c, axes)[0], centre=to_file(c.centre[None])[0]) for c in CAMERAS]
        write_poses(site / "poses.txt", stored)
    cloud = SceneCloud([site / "cloud.las"], PrepareOptions())
    for found, camera in zip(placed_cameras(site), CAMERAS, strict=True):
        np.testing.assert_allclose(found.pixels(cloud.xyz), camera.pixels(POINTS[cloud.source_rows]), atol=0.03)


def write_transforms(site, **terms):
    """As `ns-process-data` does: with the world turned, and the second photo's lens in its frame."""
    turn = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0]])
    lens = {"w": 120, "h": 80, "fl_x": 84, "fl_y": 90, "cx": 61.2, "cy": 37.6, "k1": -0.2, "k2": 0.08, "k3": -0.02}
    lens |= {"p1": 0.004, "p2": -0.002, "camera_model": "OPENCV"}
    frames = []
    for camera in CAMERAS:
        right, down, forward = camera.rotation
        to_world = turn[:, :3] @ np.column_stack([right, -down, -forward, camera.centre - ORIGIN])
        frames.append({"file_path": f"./images/{camera.name}", "transform_matrix": [*to_world.tolist(), [0, 0, 0, 1]]})
    frames[1]["fl_x"] = 42
    stated = lens | {"frames": frames, "applied_transform": turn.tolist(), "ply_file_path": "sparse_pc.ply"}
    (site / "transforms.json").write_text(json.dumps(stated | terms))
    return turn[:, :3]


@pytest.mark.parametrize("has_other_cloud", [False, True])
def test_nerfstudios_poses_fit_its_own_cloud_and_one_in_the_original_frame(site, has_other_cloud):
    clouds = {"sparse_pc.ply": (POINTS - ORIGIN) @ write_transforms(site).T, "dense.ply": POINTS - ORIGIN}
    for name, xyz in list(clouds.items())[: 1 + has_other_cloud]:
        vertices = plyfile.PlyElement.describe(np.rec.fromarrays(xyz.T, names="x,y,z"), "vertex")
        plyfile.PlyData([vertices]).write(site / name)
    assert open_scene(site, PrepareOptions()).clouds == [site / name]
    expected = [CAMERAS[0], replace(CAMERAS[1], lens=replace(LENS, fx=42)), CAMERAS[2]]
    for found, camera in zip(placed_cameras(site), expected, strict=True):
        np.testing.assert_allclose(found.pixels(xyz), camera.pixels(POINTS), atol=1e-6)


@pytest.mark.parametrize(("version", "p1", "p2"), [("1.1.0", 0.004, -0.002), ("1.2.0", -0.002, 0.004)])
def test_older_photoscan_calibrations_count_from_the_corner(site, version, p1, p2):
    write_cloud(site / "cloud.las")
    write_metashape(path := site / "cameras.xml")
    terms = f"<fx>84</fx><fy>90</fy><cx>61.2</cx><cy>37.6</cy><skew>0.1</skew><p1>{p1}</p1><p2>{p2}</p2>"
    text = re.sub("<p1>.*</p2>", terms, re.sub("<f>90.*</cy>", "", path.read_text()))
    path.write_text(text.replace("<document>", f'<document version="{version}">'))
    assert placed_cameras(site)[0].lens == replace(LENS, skew=0.1)


def test_a_real_photoscan_export_without_poses_calibrates_a_table(shared_data, site):
    write_cloud(site / "cloud.las")
    shutil.copy(shared_data / "fusion/poses/photoscan_1_2.xml", site)
    with pytest.raises(InputError, match="no camera is aligned"):
        placed_cameras(site)
    write_poses(site / "poses.txt", CAMERAS)
    assert placed_cameras(site)[0].lens == Lens(1280, 960, 603.78877, 602.11334, 575.92329, 495.30887)


def test_a_project_just_outside_its_zone_keeps_that_zone(site):
    origin = np.array([195_000.0, 2_733_000.0, 0])
    latitude, longitude = Transformer.from_crs(ZONE, 4326).transform(*origin[:2])
    assert 119.9 < longitude < 120  # where zone 51 begins
    write_cloud(site / "cloud.las", POINTS - ORIGIN + origin)
    write_reconstruction(path := site / "opensfm/reconstruction.json")
    path.write_text(path.read_text().replace(str(LATITUDE), str(latitude)).replace(str(LONGITUDE), str(longitude)))
    found = placed_cameras(site)[0]
    np.testing.assert_allclose(found.pixels(POINTS - ORIGIN + origin), CAMERAS[0].pixels(POINTS), atol=1e-3)


@pytest.mark.parametrize("project", ["OpenDroneMap", "Metashape"])
def test_a_cloud_in_the_projects_local_frame(site, project):
    write_cloud(site / "cloud.las", POINTS - ORIGIN, None)
    if project == "Metashape":
        write_metashape(site / "cameras.xml", lambda xyz: xyz - ORIGIN, crs=None)
    else:
        PROJECTS[project](site)
    found = placed_cameras(site)[0]
    np.testing.assert_allclose(found.pixels(POINTS - ORIGIN), CAMERAS[0].pixels(POINTS), atol=1e-6)


def test_an_opendronemap_project_gives_what_its_pose_table_gives(site, tmp_path):
    by_hand = shutil.copytree(site, tmp_path / "by_hand")
    write_poses(by_hand / "poses.txt", CAMERAS)
    write_calibration(by_hand / "lens.xml", LENS)
    write_cloud(by_hand / "cloud.laz")
    write_cloud(site / "odm_georeferencing/odm_georeferenced_model.laz")
    PROJECTS["OpenDroneMap"](site)
    for name in (
        "img_list.txt",
        "benchmark.txt",
        "cameras.json",
        "odm_georeferencing/odm_georeferenced_model.copc.laz",
    ):
        (site / name).touch()
    (line,), (cloud,) = infer(site, tmp_path / "a", "task.prepare.align=false")  # the scores are noise
    _, (expected,) = infer(by_hand, tmp_path / "b", "task.prepare.align=false")
    assert line["coverage"] > 0.9 and (cloud.pred_class == expected.pred_class).mean() > 0.999
    assert cloud.header.parse_crs().to_epsg() == ZONE
    assert abs(line["class_agreement"]) < 0.1 and "hardly agree" in line["warnings"][0]
    assert "hardly agree" in infer(site, tmp_path / "c")[0][0]["error"]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda p: write_reconstruction(p / "reconstruction.json", lens={"projection_type": "fisheye"}), "a fisheye"),
        (lambda p: write_reconstruction(p / "reconstruction.json", lens={"width": 9}), "'height' is missing"),
        (lambda p: (p / "reconstruction.json").write_text("[]"), "not as OpenSfM writes it"),
        (lambda p: (p / "cameras.xml").write_text("<document><chunk/></document>"), "no camera is aligned"),
        (lambda p: (p / "cameras.xml").write_text("<document><chunk/><chunk/></document>"), "has 2 chunks"),
        (lambda p: [PROJECTS["Metashape"](p), write_cloud(p / "cloud.las", crs=4087)], "differ in scale"),
        (lambda p: write_transforms(p, camera_model="OPENCV_FISHEYE"), "a OPENCV_FISHEYE camera"),
        (lambda p: write_transforms(p, frames=[{"file_path": "p0.jpg"}]), "'transform_matrix' is missing"),
        (lambda p: [PROJECTS["Metashape"](p), write_cloud(p / "more.las", crs=32650)], "different coordinate systems"),
    ],
)
def test_unusable_projects_are_named(site, write, message):
    write_cloud(site / "cloud.las")
    write(site)
    with pytest.raises(InputError, match=message):
        placed_cameras(site)


def test_each_camera_of_a_table_gets_its_own_lens_or_a_warning(site):
    write_cloud(site / "cloud.las")
    rows = ["'filename' 'x' 'y' 'z' 'omega' 'phi' 'kappa' 'camera'", "'p0' 1 2 3 0 0 0 'v2 wide 1'"]
    (site / "poses.csv").write_text("\n".join([*rows, "'p1' 1 2 3 0 0 0 'Zoom'", "Total 2 4 6 0 0 0"]))

    def focal_lengths():
        return [photo.camera.lens.fy for photo in open_scene(site, PrepareOptions()).photos]

    (site / "cameras.json").write_text(json.dumps({"wide 1": BROWN, "zoom": BROWN | {"focal_y": 2}}))
    assert focal_lengths() == [90, 240]
    write_calibration(site / "wide_1.xml", LENS)
    scene = open_scene(site, PrepareOptions())
    assert "names 2 cameras" in scene.warnings[0] and scene.unmatched == {"photos_without_pose": ["p2.jpg"]}
    write_calibration(site / "tele.xml", Lens(120, 80, 300, 300, 60, 40))
    with pytest.raises(InputError, match="its camera 'Zoom'"):
        focal_lengths()
    (site / "tele.xml").rename(site / "zoom.xml")
    assert focal_lengths() == [90, 300]


def test_real_aerial_photos_give_the_offset_without_any_classes(shared_data, tmp_path):
    source, site = shared_data / "fusion/maupertuis", tmp_path / "site"
    cameras = list(colmap.read_cameras(source / "reconstruction"))
    xyz = colmap.read_points(source / "reconstruction/points3D.txt")[0]
    normal, towards = np.linalg.svd(xyz - xyz.mean(0), full_matrices=False)[2][2], cameras[0].centre - xyz.mean(0)
    level = np.eye(4)  # the ground's plane becomes level, 100 m from the first camera
    level[:3, :3] = Rotation.align_vectors([0, 0, 1], normal * (normal @ towards))[0].as_matrix()
    level[:3, :3] *= 100 / np.linalg.norm(towards)
    (site / "scores").mkdir(parents=True)
    for camera in cameras:
        Image.new("L", (16, 9), 1).save(site / f"scores/{camera.name}.png")
    shutil.copytree(source / "images", site / "images")
    write_poses(site / "poses.txt", [moved(camera, level) for camera in cameras])
    write_calibration(site / "lens.xml", cameras[0].lens)
    for height in (0, -20):
        write_cloud(site / "cloud.las", xyz @ level[:3, :3].T + [0, 0, height], None)
        (line,), _ = infer(site, tmp_path / str(height))
        assert line["applied_offset"] == [0, 0, pytest.approx(-height, rel=0.05)] and line["texture_agreement"] > 0.7


EAST = np.tile(np.arange(64) >= 32, (48, 1)).astype(np.uint8)
MASKS = {
    "{}.png": (EAST, []),
    "{}.png.mask.png": (EAST[::2, ::2], ["task.class_names=[west,east,unused]"]),
    "{}_mask.png": (EAST * 255, ["task.prepare.masks.label_ids=[[0],[255]]"]),
    "{}.PNG": (np.uint8([[9, 0, 0], [0, 9, 0]])[EAST], ["task.prepare.masks.colours=[[9,0,0],[0,9,0]]"]),
}


def mask_scene(folder, name, mask):
    xyz, labels = field_scene(folder)
    for path in list((folder / "scores").iterdir()):
        Image.fromarray(mask).save(path.with_name(name.format(path.stem)))
        path.unlink()
    return xyz, labels


@pytest.mark.parametrize("name", MASKS)
def test_masks_serve_as_scores(tmp_path, name):
    mask, overrides = MASKS[name]
    _, labels = mask_scene(tmp_path / "in", name, mask)
    _, (cloud,) = infer(tmp_path / "in", tmp_path / "out", *overrides)
    assert cloud.pred_class.tolist() == [255] * 5 + labels[5:].tolist()
    if "prepare" in "".join(overrides):
        (line,), _ = infer(tmp_path / "in", tmp_path / "unsaid")
        assert overrides[0].partition("=")[0] in line["error"]


def test_a_pixel_without_a_class_is_no_view(tmp_path):
    _, labels = mask_scene(tmp_path / "in", "{}.png", np.where(EAST, 1, 255).astype(np.uint8))
    _, (cloud,) = infer(tmp_path / "in", tmp_path / "out")
    assert cloud.pred_class[5:].tolist() == np.where(labels[5:], 1, 255).tolist()


@pytest.mark.parametrize("orientation", [3, 6])
def test_an_upright_mask_is_turned_back_or_asked_about(tmp_path, orientation):
    _, labels = mask_scene(tmp_path / "in", "{}.png", EAST)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(EAST).save(tmp_path / "in/images/p0.png", exif=exif)
    Image.fromarray(np.array(ImageOps.exif_transpose(Image.open(tmp_path / "in/images/p0.png")))).save(
        tmp_path / "in/scores/p0.png"
    )
    if orientation == 3:
        assert "masks.upright=true" in infer(tmp_path / "in", tmp_path / "unsaid")[0][0]["error"]
    _, (cloud,) = infer(tmp_path / "in", tmp_path / "out", *["task.prepare.masks.upright=true"] * (orientation == 3))
    assert np.array_equal(cloud.pred_class[5:], labels[5:]) and cloud.confidence[5:].min() == 1
