import shutil
from collections import Counter

import laspy
import numpy as np
import pytest

from data.file_lists import LeftOut
from data.lidar import label_maps, waymo
from data.lidar.scan import NO_RING
from data.lidar.scan_files import BinLayout, ScanDataset, ScanFiles, read_scan, rings_from_order
from data.lidar.surveys.settings import SurveySettings
from data.lidar.surveys.windows import Windows
from engines import UserError, load_config
from engines.errors import InputError
from funcs.lidar.datasets import Splits
from funcs.lidar.settings import LidarSettings
from tests.lidar.datasets import POINTS, read_survey, write_kitti, write_nuscenes, write_survey, write_waymo


def open_split(root, split, dataset="semantickitti", cache=None, **keys):
    settings = LidarSettings(dataset, str(root), **{"allow_missing_sequences": True, **keys})
    return Splits(settings, settings.label_map, cache or root / ".run", check_files=True).open(split)


def labels_of(source):
    return np.concatenate([scan.labels[own] for index in range(len(source)) for scan, own in source[index].pieces])


def test_real_semantickitti_class_counts(shared_data):
    counts = np.bincount(labels_of(open_split(shared_data / "lidar/semantickitti", "val")))
    assert counts.tolist() == [
        24674, 6250, 65, 0, 0, 0, 644, 0, 0, 72599, 368, 97368, 0, 7788, 1952, 65004, 11279, 77012, 1684, 2939,
    ]  # fmt: skip


def test_real_nuscenes_files(shared_data):
    root = shared_data / "lidar/nuscenes"
    files = ScanFiles("a", (*root.glob("labelled*/*.pcd.bin"),), next(root.glob("labelled*/*_lidarseg.bin")))
    labels = labels_of(ScanDataset(root, [files], BinLayout(), label_maps.NUSCENES))
    assert Counter(labels.tolist()) == {4: 2, 11: 15, 14: 1, 15: 12, 16: 1, 0: 9}
    scan = read_scan(next(root.glob("unlabelled/*.bin")), BinLayout())
    assert (len(scan), scan.attributes["intensity"].max()) == (34_688, 1)
    assert np.median(scan.inclination[scan.rings == 0]) > 5 > -10 > np.median(scan.inclination[scan.rings == 24])


@pytest.mark.parametrize("below", ["", "dataset", "dataset/sequences"])
def test_any_level_of_the_kitti_archive_serves_as_root(tmp_path, below):
    root = write_kitti(tmp_path / "labels velodyne/dataset").parent
    (root / "dataset/sequences/00/velodyne/._000000.bin").write_bytes(b"Finder")
    source = open_split(root / below, "train")
    assert (len(source), set(labels_of(source))) == (2, {1, 9})


def test_scribbles_train_and_full_labels_validate(tmp_path):
    sources = [open_split(write_kitti(tmp_path), split, "scribblekitti") for split in ("train", "val")]
    assert [np.count_nonzero(labels_of(source)) for source in sources] == [40, 2 * POINTS]


@pytest.mark.parametrize("dataset", ["semantickitti", "nuscenes", "waymo", "las"])
def test_a_wrong_root_is_named_with_the_layout(tmp_path, dataset):
    with pytest.raises(InputError, match=rf"task.root: {tmp_path}.* Point it at a folder holding"):
        open_split(tmp_path, "train", dataset)


def test_missing_sequences_are_an_error_by_default(tmp_path):
    with pytest.raises(InputError, match=r"sequence 01, 02, .*allow_missing_sequences"):
        open_split(write_kitti(tmp_path), "train", allow_missing_sequences=False)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("velodyne/000001.bin", lambda data: data[:-3], "000001.bin is truncated"),
        ("velodyne/000001.bin", lambda data: data[:-16], "000001.label has 200 labels, but .* 199 points"),
        ("labels/000001.label", lambda data: data[:-1], "000001.label is truncated"),
        ("labels/000001.label", lambda data: b"\x7b\0\0\0" + data[4:], "000001.label has label ids .*: 123. Add them"),
        ("labels/000001.label", None, "000001.label is missing"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, change, message):
    path = write_kitti(tmp_path) / "sequences/00" / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(InputError, match=message):
        labels_of(open_split(tmp_path, "train"))


def test_another_sensors_rows_are_refused_until_described(tmp_path):
    original = write_nuscenes(tmp_path) / "samples/LIDAR_TOP/61.pcd.bin"
    renamed = tmp_path / "scan.bin"
    shutil.copy(original, renamed)
    with pytest.raises(InputError, match=r"task\.bin\.columns"):
        read_scan(renamed, BinLayout())
    described, wanted = read_scan(renamed, BinLayout(5, 255)), read_scan(original, BinLayout())
    assert np.array_equal(described.attributes["intensity"], wanted.attributes["intensity"])
    assert set(rings_from_order(described)) == {NO_RING}


def test_own_label_map_replaces_the_datasets(tmp_path):
    source = open_split(write_kitti(tmp_path), "train", classes={"flat": [48, 40]}, ignore=[252])
    assert set(labels_of(source)) == {0, 1}
    assert source.label_map.to_raw(np.array([1])).tolist() == [48]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"classes": {"a": [1], "b": [1]}}, "id 1 once"),
        ({"classes": {"a": []}}, "task.classes.a"),
        ({"ignore": [2**16]}, r"task.ignore\[0\]"),
        ({"range_image": {"rows": 40}}, "task.range_image.rows"),
        ({"las": {"tile": 10}}, "training_window"),
        ({"dataset": "simulated", "root": "data"}, "task.root has no effect"),
        ({"inference": {"heights": True}, "classes": {"ground": [2]}}, "heights has no effect"),
        ({"cylinder": {"radius": 9}}, "no effect with task.model.name=minkunet"),
        ({"features": ["elongation"]}, "task.features"),
        ({"dataset": "waymo", "submit": "test"}, "no submission format"),
        ({"sequences": {"validation": [8]}}, "train, val, test"),
    ],
)
def test_settings_name_the_key(keys, message):
    with pytest.raises(UserError, match=message):
        load_config({"task_class": "funcs.lidar.task.LidarTask", "task": keys})


def test_nuscenes_splits_follow_the_official_scenes(tmp_path):
    write_nuscenes(tmp_path, "v1.0-trainval", scenes=(1, 2, 3, 553))
    train, val = (open_split(tmp_path, split, "nuscenes") for split in ("train", "val"))
    assert [[files.name for files in source.scans] for source in (train, val)] == [
        ["token1", "token2"],
        ["token3", "token553"],
    ]
    assert set(labels_of(val)) == {4, 11}
    (tmp_path / "v1.0-trainval/scene.json").write_text('[{"token": ')
    with pytest.raises(InputError, match=r"scene\.json is truncated"):
        open_split(tmp_path, "val", "nuscenes")


def test_waymo_joins_both_returns(tmp_path):
    scan = open_split(write_waymo(tmp_path), "val", "waymo").draw(0, None)
    rows = np.vstack([np.load(path) for path in sorted(tmp_path.glob("val*/*/part/segment_0.npy"))])
    assert np.allclose(scan.xyz, rows[:, 3:6])
    assert np.allclose(scan.attributes["intensity"], np.tanh(rows[:, 1]))
    assert np.array_equal(scan.labels, rows[:, 6])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line", ["/old/first/part/segment_1.npy", '"D:\\waymo\\segment_1.npy" ', "segment_1"])
def test_waymo_frame_lists_as_people_save_them(tmp_path, line, encoding):
    frames = write_waymo(tmp_path) / "frames.txt"
    frames.write_text(f"{line}\r\n\r\n# a comment\r\n", encoding)
    assert [frame.name for frame in waymo.list_scans(tmp_path, "train", frames, LeftOut(tmp_path))] == ["segment_1"]


def all_pieces(path, **keys):
    settings = SurveySettings(tile=20, overlap=3, above_terrain=False, **keys)
    windows = Windows(read_survey(path, settings, ["gps_time"]), settings, ["gps_time"])
    return [piece for tile in range(len(windows.tiles.keys)) for piece, _ in windows.covering(tile)]


@pytest.mark.parametrize("max_points", [100, 10_000])
def test_windows_own_each_point_once_and_hold_all_their_context(tmp_path, max_points):
    path = write_survey(tmp_path / "a.laz")
    xyz, owned = laspy.read(path).xyz, []
    for scan, own in all_pieces(path, max_window_points=max_points):
        rows = scan.attributes["gps_time"].astype(int)
        owned += rows[own].tolist()
        assert len(scan) <= max_points
        assert np.ptp(xyz[rows] - scan.xyz, axis=0).max() < 2e-4  # one shift, with no precision lost in UTM
        near = np.abs(xyz[:, None, :2] - xyz[rows[own], :2]).max(axis=2).min(axis=1) < (
            2.99 if max_points > 100 else 0.7
        )
        assert set(np.flatnonzero(near)) <= set(rows)
    assert sorted(owned) == list(range(len(xyz)))


def test_feet_and_a_far_origin_give_the_same_windows(tmp_path):
    metres = all_pieces(write_survey(tmp_path / "m.las", 300, origin=(0, 0, 10)))
    feet = all_pieces(write_survey(tmp_path / "ft.las", 300, feet=True))
    for first, second in zip(metres, feet, strict=True):
        assert np.allclose(first.scan.xyz, second.scan.xyz, atol=1e-3)


def test_surveys_hold_out_their_eastern_part_and_name_vendor_codes(tmp_path, caplog):
    path = write_survey(tmp_path / "a.laz")
    with pytest.raises(InputError, match=r"a\.laz has label ids .*: 208"):
        open_split(tmp_path, "train", "las")
    keys = {"ignore_unknown": True, "features": ["gps_time"]}
    east = []
    for source in (open_split(tmp_path, split, "las", **keys) for split in ("train", "val")):
        rows = [scan.attributes["gps_time"][own] for i in range(len(source)) for scan, own in source[i].pieces]
        east.append(laspy.read(path).X[np.concatenate(rows).astype(int)])
    assert east[0].max() < east[1].min()
    assert (len(east[0]) + len(east[1]), len(east[1])) == (3000, pytest.approx(600, abs=3))
    assert "208" in caplog.text


def test_a_real_survey_has_the_tiles_that_stored_runs_counted(shared_data, tmp_path):
    source = open_split(shared_data / "aerial", "val", "las", tmp_path, ignore_unknown=True)
    cloud = laspy.read(source.paths[0])
    counts = np.unique((cloud.xyz - cloud.header.mins)[:, :2].round(6) // 50, axis=0, return_counts=True)[1]
    assert [sum(own.sum() for _, own in source[index].pieces) for index in range(len(source))] == counts.tolist()


def test_a_changed_survey_is_read_again_and_one_too_large_is_refused(tmp_path):
    for count in (500, 700):
        write_survey(tmp_path / "val/a.las", count)
        assert len(labels_of(open_split(tmp_path, "val", "las", ignore=[208]))) == count
    with pytest.raises(InputError, match=r"task\.las\.max_points"):
        read_survey(tmp_path / "val/a.las", SurveySettings(max_points=699), [])
