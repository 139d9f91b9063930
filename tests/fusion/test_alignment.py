"""A cloud that is out of place is projected where the photos put it, or refused."""

import re
import shutil

import laspy
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

from data.formats import las
from data.fusion.cameras import Camera, Lens
from data.fusion.metashape import write_calibration
from data.fusion.omega_phi_kappa import write_poses
from data.fusion.options import PrepareOptions
from data.fusion.scene_views import aligned_views
from data.fusion.scenes import open_scene
from data.fusion.synthetic_files import write_village
from tests.fusion.builders import LOOKING_DOWN, infer


@pytest.fixture(scope="module")
def village(tmp_path_factory):
    """Its folder, and its labelled cloud."""
    site = tmp_path_factory.mktemp("village") / "site"
    write_village(site, [5], photos=6, points=8000, degraded=True)
    (site / "masks").rename(site / "scores")
    (line,), (cloud,) = infer(site, site.parent / "labelled")
    assert "warnings" not in line and line["applied_offset"] == [0, 0, 0] and line["class_agreement"] > 0.7
    return site, cloud


def with_cloud(site, folder, xyz):
    shutil.copytree(site, folder)
    las.write_points(folder / "lidar/site.laz", xyz, {})
    return folder


@pytest.mark.parametrize(("shift", "grey_photos"), [((0, 0, -20), False), ((0, 0, -20), True), ((3, -4, 2), False)])
def test_a_shifted_cloud_gets_its_labels_and_keeps_its_coordinates(village, tmp_path, shift, grey_photos):
    right, site = village[1], with_cloud(village[0], tmp_path / "site", village[1].xyz + shift)
    for path in (site / "images").iterdir() if grey_photos else ():
        Image.new("RGB", (96, 72), "grey").save(path)
    (line,), (cloud,) = infer(site, tmp_path / "out")
    assert line["applied_offset"] == pytest.approx(-np.array(shift), abs=0.6) and "moved by" in line["warnings"][0]
    assert np.array_equal(cloud.xyz, laspy.read(site / "lidar/site.laz").xyz)
    assert (cloud.pred_class == right.pred_class).mean() > 0.9


def test_without_alignment_the_offset_is_only_advised(village, tmp_path):
    right, site = village[1], with_cloud(village[0], tmp_path / "site", village[1].xyz - [0, 0, 20])
    (line,), (cloud,) = infer(site, tmp_path / "out", "task.prepare.align=false")
    assert line["suggested_height_offset"] == pytest.approx(20, abs=0.6) and "do not fit" in line["warnings"][0]
    assert (cloud.pred_class == right.pred_class).mean() < 0.8
    (line,), (cloud,) = infer(site, tmp_path / "given", "task.prepare.height_offset=20")
    assert "warnings" not in line and (cloud.pred_class == right.pred_class).mean() > 0.999


@pytest.mark.parametrize(
    ("motion", "cause"),
    [(np.eye(3)[[1, 0, 2]], ""), (Rotation.from_euler("z", 25, degrees=True).as_matrix(), r"turned by about -2\d°")],
    ids=["x and y swapped", "turned"],
)
def test_a_cloud_that_no_shift_mends_is_refused(village, tmp_path, motion, cause):
    middle = village[1].xyz.mean(0)
    site = with_cloud(village[0], tmp_path / "site", (village[1].xyz - middle) @ motion.T + middle)
    (line,), _ = infer(site, tmp_path / "out")
    assert re.search(f"The photos do not fit.*{cause}", line["error"]) and not list((tmp_path / "out").glob("*.laz"))


@pytest.mark.parametrize("scene", ["val/seq07", "train/seq01"])
def test_a_real_street_three_metres_too_low_is_raised(shared_data, tmp_path, scene):
    """A car's photos differ little from one to the next, so they agree fairly well at any height."""
    folder = shared_data / "streets/kitti" / scene
    for photo in (folder / "images").iterdir():
        Image.new("L", (16, 5), 1).save(tmp_path / f"{photo.stem}.png")
    options = PrepareOptions(scores=str(tmp_path), sample_points=4000, height_offset=-3)
    views = aligned_views(open_scene(folder, options), options, tmp_path)
    assert views.offset.tolist() == [0, 0, pytest.approx(0, abs=0.3)]


@pytest.mark.parametrize("slope", [0, 0.3])
def test_a_plane_is_never_moved_sideways_to_where_the_photos_have_more_texture(tmp_path, slope):
    rng, site = np.random.default_rng(0), tmp_path / "site"
    grain = 150 * ndimage.gaussian_filter(rng.normal(size=(300, 300)), 1.5) * (np.arange(300) > 150)
    lens = Lens(120, 90, 100.0, 100.0, 60.0, 45.0)
    cameras = [Camera(f"p{x}", lens, LOOKING_DOWN, np.array([x, x / 2, 80.0])) for x in (-20, 0, 20)]
    for name in ("images", "scores", "pose"):
        (site / name).mkdir(parents=True)
    v, u = np.mgrid[:90, :120] + 0.5
    rays = np.stack([(u - 60) / 100, (45 - v) / 100, -np.ones_like(u)])
    for camera in cameras:
        x, y, _ = camera.centre[:, None, None] + rays * (80 - slope * camera.centre[0]) / (1 + slope * rays[0])
        grey = 128 + ndimage.map_coordinates(grain, [y + 150, x + 150], order=1) + rng.normal(0, 5, x.shape)
        Image.fromarray(np.uint8(grey.clip(0, 255))).save(site / f"images/{camera.name}.png")
        Image.fromarray(np.uint8(x > 3)).save(site / f"scores/{camera.name}.png")
    write_poses(site / "pose/poses.txt", cameras)
    write_calibration(site / "pose/lens.xml", lens)
    xy = rng.uniform(-25, 25, (2000, 2))
    las.write_points(site / "cloud.las", np.column_stack([xy, slope * xy[:, 0] - 10 + rng.normal(0, 0.1, 2000)]), {})
    (line,), _ = infer(site, tmp_path / "out")
    assert line["applied_offset"] == [0, 0, pytest.approx(10, abs=0.5)]
