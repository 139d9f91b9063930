import json
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from data.formats import las
from data.fusion import scene_views
from data.fusion.batch_files import BatchFile, Selection
from data.fusion.options import PrepareOptions
from data.fusion.scenes import open_scene
from engines import UserError
from funcs.fusion import prepare
from tests.fusion.builders import UTM, field_scene
from tests.support.processes import Job

SMALL_FILES = PrepareOptions(points_per_file=100)


@pytest.fixture
def scene(tmp_path):
    field_scene(tmp_path / "field")
    return tmp_path / "field"


def contents(output):
    return {path.name: torch.load(path, weights_only=True) for path in sorted(output.glob("*/*.pt"))}


def test_batch_files_hold_each_point_once_with_its_views_nearest_first(tmp_path):
    xyz, labels = field_scene(tmp_path / "field")
    (report,) = prepare.prepare_scenes(tmp_path / "field", tmp_path / "out", SMALL_FILES)
    assert report["points_by_view_count"] == [5, 0, 0, 595, 0, 0, 0, 0, 0] and report["unmatched"] == {}
    assert (tmp_path / "out/reports/train/field.png").is_file()
    files = [BatchFile(path) for path in (tmp_path / "out/train").iterdir()]
    assert sorted(np.concatenate([file.point_index() for file in files])) == list(range(600))
    for file in files:
        rows, views = file.point_index(), file.views(Selection())
        assert file.num_points <= 100 and views.target.tolist() == labels[rows].tolist()
        assert not views.cues[~views.mask].any() and not views.probs[~views.mask].any()
        np.testing.assert_allclose(file.coordinates(), xyz[rows], atol=1e-8, rtol=0)
        seen, heights = rows >= 5, np.array([10, 11, 12])
        reach = np.linalg.norm(xyz[rows[seen], :2] - UTM[:2], axis=1)[:, None]
        np.testing.assert_allclose(views.cues[seen, :3, 0], np.arctan2(reach, heights), atol=1e-5)
        np.testing.assert_allclose(views.cues[seen, :3, 1], np.log(np.hypot(reach, heights)), atol=1e-5)
        east = np.where(labels[rows[seen], None], [0.9, 0.8, 0.7], 0.1)
        np.testing.assert_allclose(views.probs[seen, :3, 1], east, atol=1e-3)


def prepare_until_killed(scene, output, owner, method, calls):
    original, left = getattr(owner, method), iter(range(calls))

    def dying(*arguments):
        if next(left, None) is None:
            signal.raise_signal(signal.SIGKILL)
        return original(*arguments)

    setattr(owner, method, dying)
    prepare.prepare_scenes(scene, output, SMALL_FILES)


def test_a_killed_preparation_goes_on_where_it_stopped(scene, tmp_path, monkeypatch):
    prepare.prepare_scenes(scene, tmp_path / "whole", SMALL_FILES)
    stages = [(scene_views.SceneViews, "_sample_photo", 2), (scene_views.SceneViews, "tile", 3)]
    for stage in stages:
        Job(before=partial(prepare_until_killed, scene, tmp_path / "killed", *stage)).expect(-signal.SIGKILL)
        assert not contents(tmp_path / "killed")
    monkeypatch.setattr(scene_views.SceneViews, "_sample_photo", lambda *_: pytest.fail("a photo was sampled again"))
    prepare.prepare_scenes(scene, tmp_path / "killed", SMALL_FILES)
    files = sorted((tmp_path / "whole/train").iterdir())
    assert [path.read_bytes() for path in files] == [(tmp_path / "killed/train" / p.name).read_bytes() for p in files]


def test_only_changed_scenes_are_prepared_again_and_no_stale_file_stays(scene, tmp_path):
    output = tmp_path / "out"
    prepare.prepare_scenes(scene, output, SMALL_FILES)
    (output / "train/mine.pt").write_bytes(b"not ours")
    written = {path: path.stat().st_mtime_ns for path in output.glob("train/*")}
    prepare.prepare_scenes(scene, output, SMALL_FILES)
    assert written == {path: path.stat().st_mtime_ns for path in output.glob("train/*")}

    np.save(scene / "scores/p0.npy", np.where(np.load(scene / "scores/p0.npy") > 0.5, 0.75, 0.25))
    prepare.prepare_scenes(scene, output, SMALL_FILES)
    file = BatchFile(next(output.glob("train/field*"))).views(Selection())
    assert (file.probs[file.mask[:, 0], 0].amax(1) == 0.75).all()
    prepare.prepare_scenes(scene, output, PrepareOptions(), default_split="val")
    assert sorted(path.relative_to(output).as_posix() for path in output.glob("*/*.pt")) == [
        "train/mine.pt",
        "val/field.0000.000.pt",
    ]


def test_files_that_somebody_changed_are_kept_when_a_scene_is_redone(scene, tmp_path):
    output = tmp_path / "out"
    prepare.prepare_scenes(scene, output, SMALL_FILES)
    theirs = ["train/field.0003.000.pt", "train/field.9999.000.pt", "reports/train/field.png"]
    for name in theirs:
        (output / name).write_text("mine")
    prepare.prepare_scenes(scene, output, PrepareOptions())
    assert list(contents(output)) == ["field.0000.000.pt"]
    kept = {path.relative_to(output / ".kept").as_posix(): path.read_text() for path in output.glob(".kept/**/*.*")}
    assert kept == dict.fromkeys(theirs, "mine")

    (output / "train/field.0000.000.pt").write_text("mine")
    prepare.main(["--input_dir", str(scene), "--output_dir", str(output), "--overwrite"])
    assert len(contents(output)["field.0000.000.pt"]["mask"]) == 600


def test_a_second_scene_of_the_same_name_does_not_replace_the_first(scene, tmp_path):
    prepare.prepare_scenes(scene, tmp_path / "out", SMALL_FILES)
    with pytest.raises(UserError, match="already holds a scene named field"):
        prepare.prepare_scenes(shutil.copytree(scene, tmp_path / "other/field"), tmp_path / "out", SMALL_FILES)


def test_the_gridnet_preset_reads_its_layout_and_maps_its_labels(tmp_path):
    for zone in ("t1z4", "t1z5"):
        xyz, _ = field_scene(tmp_path / zone, points=46)
        (tmp_path / zone / "cloud.las").unlink()
        (tmp_path / zone / "lidar").mkdir()
        (tmp_path / zone / "pose/poses.txt").rename(tmp_path / zone / "pose/cameras_pose.txt")
        (tmp_path / zone / "pose/lens.xml").rename(tmp_path / zone / "pose/camera_calibration.xml")
        fields = {"ground_truth": np.arange(46, dtype=np.uint8) % 23} if zone == "t1z4" else {}
        las.write_points(tmp_path / zone / f"lidar/{zone}.las", xyz, fields)
        for path in (tmp_path / zone / "scores").iterdir():
            np.save(path, np.full((11, 6, 8), 1 / 11))
    (tmp_path / "split.json").write_text(json.dumps({"train": ["t1z4"], "val": [], "test": ["t1z5"]}))
    prepare.main(["--config", "fusion/gridnet_hd", "--input_dir", str(tmp_path), "--output_dir", str(tmp_path / "out")])
    test, train = contents(tmp_path / "out").values()
    classes = [0, 0, 0, 0, 0, 1, 2, 2, 3, 3, 3, 3, 255, 255, 4, 5, 6, 7, 7, 8, 9, 10, 255]
    assert train["target"][train["point_index"].argsort()].tolist() == classes * 2
    assert "target" not in test


def test_unmatched_photos_are_reported_by_cause(scene, tmp_path):
    (scene / "images/p0.png").rename(scene / "images/extra.png")
    (scene / "scores/p1.npy").unlink()
    (scene / "scores/p2.npy").rename(scene / "scores/P2.png.scores.npy")
    (report,) = prepare.prepare_scenes(scene, tmp_path / "out", PrepareOptions(sample_points=50))
    assert (report["photos_used"], report["points"]) == (1, 50)
    assert report["unmatched"] == {
        "poses_without_photo": ["p0"],
        "photos_without_scores": ["p1"],
        "photos_without_pose": ["extra.png"],
    }


def test_photos_of_one_name_are_told_apart_by_their_folders(scene):
    for folder in ("left", "right"):
        for kind, name in (("images", "p0.png"), ("scores", "p0.npy")):
            (scene / kind / folder).mkdir()
            shutil.copy(scene / kind / name, scene / kind / folder)
    (scene / "pose/poses.txt").write_text("left/p0.png 0 0 0 0 0 0\nright\\p0.png 0 0 0 0 0 0\np0 0 0 0 0 0 0")
    photos = open_scene(scene, PrepareOptions()).photos
    folders = [(photo.path.parent.name, photo.scores.parent.name) for photo in photos]
    assert folders == [("left", "left"), ("images", "scores"), ("right", "right")]


FAULTS = {
    "same coordinate system": lambda s: (s / "pose/poses.txt").write_text("p0 0 0 10 0 0 0"),
    "No pose in .* is named like a photo": lambda s: (s / "pose/poses.txt").write_text("other 0 0 10 0 0 0"),
    "task.prepare.segmenter": lambda s: shutil.rmtree(s / "scores"),
    "needs a Metashape calibration": lambda s: (s / "pose/lens.xml").unlink(),
    "Choose with task.prepare.cloud": lambda s: (s / "second.ply").touch(),
    "p0.png is stored as 48×64": lambda s: Image.new("RGB", (48, 64)).save(s / "images/p0.png"),
    "p0.npy does not hold probabilities": lambda s: np.save(s / "scores/p0.npy", np.ones((2, 6, 8))),
    "p0.npy has the shape": lambda s: np.save(s / "scores/p0.npy", np.full((48, 64, 2), 0.5)),
    "p0.npy is not a readable": lambda s: (s / "scores/p0.npy").write_bytes(b"\x93NUMPY"),
    "differ in their number of classes": lambda s: np.save(s / "scores/p0.npy", np.full((4, 6, 8), 0.25)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_scene_is_refused_with_its_cause(scene, tmp_path, message):
    FAULTS[message](scene)
    with pytest.raises(Exception, match=message) as caught:
        prepare.prepare_scenes(scene, tmp_path / "out", PrepareOptions())
    assert caught.value.exit_code == 2 and not contents(tmp_path / "out")
