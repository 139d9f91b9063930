"""Training, evaluation, submission and inference through the engine, on each dataset's layout."""

import json
import shutil
import zipfile

import laspy
import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score

import engines
from data.lidar.scan import Piece, Scan
from engines import Engine, load_config
from engines.configuration.presets import BUILT_IN_FOLDER, presets_in
from funcs.lidar.networks import build_network, to_batch
from funcs.lidar.prediction import predict
from funcs.lidar.settings import InferenceSettings, LidarSettings
from models.lidar.layers import Logits
from tests.lidar.datasets import POINTS, write_kitti, write_nuscenes, write_survey, write_waymo

TINY = [
    "task.model.width=0.125", "task.model.depth=10", "task.voxel_size=0.5", "task.inference.pictures=false",
    "train.max_steps=2", "train.batch_size=2", "train.num_workers=0",
]  # fmt: skip
KITTI_IDS = {10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81}


def train(preset, root, *overrides):
    run_dir = root.with_name("run")
    Engine(load_config(preset, [*TINY, f"task.root={root}", *overrides]), "train", run_dir=run_dir).train()
    return run_dir


def evaluate(run_dir, output_dir, *overrides):
    return Engine(None, "eval", run_dir=run_dir, output_dir=output_dir, overrides=list(overrides)).eval()


def infer(run_dir, input_dir, output_dir, *overrides):
    lines = Engine(
        None, "infer", run_dir=run_dir, input_dir=input_dir, output_dir=output_dir, overrides=list(overrides)
    ).infer()
    return {line["input"]: line for line in lines}


@pytest.fixture(scope="module")
def kitti(tmp_path_factory):
    root = write_kitti(tmp_path_factory.mktemp("kitti") / "data")
    unbiased = ["task.class_weights.road=1", "task.augment.sector_degrees=360"]
    return root, train("lidar/semantickitti_small", root, "train.max_steps=25", *unbiased)


def test_eval_equals_scoring_the_inferred_files(kitti, tmp_path):
    root, run_dir = kitti
    lines = infer(run_dir, root / "sequences/08", tmp_path / "infer", "task.inference.pictures=true")
    assert [line["outputs"]["labels"] for line in lines.values()] == ["velodyne/000000.label", "velodyne/000001.label"]
    predicted = np.concatenate([np.fromfile(path, "<u4") for path in sorted(tmp_path.glob("infer/*/*.label"))])
    raw = np.concatenate([np.fromfile(path, "<u4") for path in sorted(root.glob("sequences/08/labels/*"))])
    truth = np.where(raw == 40, 40, 10)
    iou = jaccard_score(truth, predicted, labels=[10, 40], average=None)
    metrics = evaluate(run_dir, tmp_path / "eval", "task.inference.tta=true", "task.inference.pictures=true")["val"]
    assert metrics["accuracy"] == pytest.approx(np.mean(truth == predicted))
    assert (metrics["miou"], metrics["miou_present"]) == pytest.approx((iou.sum() / 19, iou.mean()))
    assert min(metrics["accuracy"], metrics["accuracy_tta"]) > 0.7
    assert len(list(tmp_path.rglob("*.png"))) == 4


def test_a_copy_of_a_validation_scan_is_refused_for_training(tmp_path):
    root = write_kitti(tmp_path / "data")
    shutil.copy(root / "sequences/08/velodyne/000001.bin", root / "sequences/00/velodyne/000000.bin")
    with pytest.raises(engines.UserError, match=r"08/velodyne/000001.bin is for validation.*00/velodyne/000000.bin"):
        train("lidar/semantickitti_small", root)


def test_a_corrected_label_file_of_the_same_size_does_not_resume(tmp_path):
    root = write_kitti(tmp_path / "data")
    train("lidar/semantickitti_small", root, "train.max_steps=1")
    np.full(POINTS, 48, "<u4").tofile(root / "sequences/00/labels/000000.label")
    with pytest.raises(engines.UserError, match="content of its files"):
        train("lidar/semantickitti_small", root, "train.max_steps=1")


def test_tta_averages_probabilities_over_turns_and_a_bias_shifts_the_decision():
    class East(torch.nn.Linear):
        """Fairly sure of class 1 east of the sensor, and all but undecided elsewhere; class 0 tops both."""

        def forward(self, features, coords):
            scores = torch.where(features[:, :1] > 0, torch.tensor([9, 2.0, 0]), torch.tensor([9, 0, 0.1]))
            return Logits(scores)

    classes = ["car", "road"]
    west = Piece(Scan.of(np.array([[-5.0, 0, 0]]), intensity=np.zeros(1)), np.ones(1, bool))
    assert [predict(East(1, 1), LidarSettings(), classes, west, tta).item() for tta in (False, True)] == [2, 1]
    assert predict(East(1, 1), LidarSettings(inference=InferenceSettings({"road": -0.2})), classes, west).item() == 1


def test_nothing_high_above_the_terrain_is_ground():
    class Level(torch.nn.Linear):
        def forward(self, features, coords):
            return Logits(torch.tensor([0, 5.0, 1, 2]).expand(len(features), 4))

    piece = Piece(Scan.of(np.array([[0, 0, 1.0], [0, 0, 8]]), intensity=np.zeros(2)), np.ones(2, bool))
    assert predict(Level(1, 1), LidarSettings("las"), ["ground", "tree", "roof"], piece).tolist() == [1, 3]


def test_semantickitti_submission_has_folder_entries_and_raw_ids(kitti, tmp_path):
    metrics = evaluate(kitti[1], tmp_path, "task.submit=test")["submission_test"]
    assert metrics["missing_sequences"] == [str(number) for number in range(12, 22)]
    with zipfile.ZipFile(tmp_path / "submission_test/submission.zip") as archive:
        folder = "sequences/11/predictions/"
        wanted = ["sequences/", "sequences/11/", folder, f"{folder}000000.label", f"{folder}000001.label"]
        assert archive.namelist() == wanted
        labels = np.frombuffer(archive.read(wanted[-1]), "<u4")
    assert len(labels) == POINTS
    assert set(labels) <= KITTI_IDS


def test_infer_copes_with_odd_scans_and_names_bad_ones(kitti, tmp_path):
    folder = write_waymo(write_nuscenes(tmp_path / "in"))
    scan = np.fromfile(kitti[0] / "sequences/08/velodyne/000000.bin", "<f4").reshape(-1, 4)
    scan.tofile(folder / "clean.bin")
    scan[::-1].tofile(folder / "clean.BIN")
    np.insert(scan, 5, np.nan, axis=0).tofile(folder / "nan.bin")
    (folder / "empty.bin").touch()
    (folder / "cut.bin").write_bytes(scan.tobytes()[:-2])
    write_survey(folder / "survey.laz", 300)
    lines = infer(kitti[1], folder, tmp_path / "out", "task.inference.pictures=true")

    def labels(name):
        return np.fromfile(tmp_path / "out" / lines[name]["outputs"]["labels"], "<u4")

    assert [name for name, line in lines.items() if "error" in line] == ["cut.bin", "survey.laz"]
    assert "truncated" in lines["cut.bin"]["error"]
    assert np.array_equal(np.delete(labels("nan.bin"), 5), labels("clean.bin"))
    assert np.mean(labels("clean.BIN")[::-1] == labels("clean.bin")) > 0.95
    assert (len(labels("empty.bin")), lines["nan.bin"]["unusable_points"]) == (0, 1)
    assert len(labels("samples/LIDAR_TOP/61.pcd.bin")) == POINTS
    assert "trained on surveys" in lines["survey.laz"]["error"]


def test_a_scan_gets_the_same_labels_in_any_format_and_its_confidence_is_the_softmax(kitti, tmp_path):
    scan = np.fromfile(kitti[0] / "sequences/08/velodyne/000000.bin", "<f4").reshape(-1, 4)
    scan[7] = np.nan
    (folder := tmp_path / "in").mkdir()
    scan.tofile(folder / "a.bin")
    pcd = (
        f"FIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nWIDTH {POINTS}\nHEIGHT 1\nPOINTS {POINTS}\nDATA binary\n"
    )
    fields = "".join(f"property float {name}\n" for name in ("x", "y", "z", "scalar_Intensity"))
    ply = f"ply\nformat binary_little_endian 1.0\nelement vertex {POINTS}\n{fields}end_header\n"
    for name, header, gain in [("b.pcd", pcd, 1), ("c.ply", ply, 1), ("ros.pcd", pcd, 255)]:
        (folder / name).write_bytes(header.encode() + (scan * np.float32([1, 1, 1, gain])).tobytes())
    lines = infer(kitti[1], folder, tmp_path / "out", "task.inference.confidence=true")
    labels, confidence = np.fromfile(tmp_path / "out/a.label", "<u4"), np.load(tmp_path / "out/a.bin.confidence.npy")
    assert len(set(labels)) > 1
    for name in ("b.pcd", "c.ply"):
        cloud = laspy.read(tmp_path / "out" / lines[name]["outputs"]["labels"])
        assert np.array_equal(cloud.classification, np.delete(labels, 7))
        assert cloud.confidence == pytest.approx(np.delete(confidence, 7), abs=1e-3)
    assert "task.bin.intensity_scale" in lines["ros.pcd"]["error"]

    loaded, finite = engines.load(kitti[1]), np.delete(scan, 7, axis=0)
    batch = to_batch(loaded.task.settings, Scan.of(finite[:, :3], intensity=finite[:, 3]))
    with torch.no_grad():
        wanted = loaded.model(**batch.inputs).main[:, 1:].softmax(dim=1).amax(dim=1)[batch.point_cells]
    assert confidence == pytest.approx(np.insert(wanted.numpy(), 7, 0), abs=1e-3)


def test_nuscenes_from_training_to_submission(tmp_path):
    root = write_nuscenes(write_nuscenes(tmp_path / "data"), "v1.0-test", scenes=(77,))
    run_dir = train("lidar/nuscenes_minkunet34", root, "task.nuscenes_version=v1.0-mini")
    evaluate(run_dir, tmp_path / "eval", "task.submit=test")
    with zipfile.ZipFile(tmp_path / "eval/submission_test/submission.zip") as archive:
        meta = json.loads(archive.read("test/submission.json"))["meta"]
        labels = archive.read("lidarseg/test/token77_lidarseg.bin")
    assert meta == {"use_camera": False, "use_lidar": True, "use_radar": False, "use_map": False, "use_external": False}
    assert len(labels) == POINTS
    assert set(labels) <= set(range(1, 17))
    lines = infer(run_dir, root, tmp_path / "infer")
    assert len(lines) == 4
    assert (tmp_path / "infer/samples/LIDAR_TOP/77_lidarseg.bin").read_bytes() == labels


def test_waymo_labels_each_return_in_its_own_file(tmp_path):
    root = write_waymo(tmp_path / "data")
    lines = infer(train("lidar/waymo_minkunet34", root), root / "val_with_label", tmp_path / "infer")
    assert [len(np.load(tmp_path / "infer" / line["outputs"]["labels"])) for line in lines.values()] == [
        150,
        150,
        50,
        50,
    ]


def test_surveys_with_a_users_label_map_keep_order_attributes_and_crs(tmp_path):
    root, config = tmp_path / "data", tmp_path / "mine.yaml"
    for split in ("train", "val"):
        source = write_survey(root / split / "a.laz", 1500 + len(split), feet=True, extent=50)
    config.write_text("base: lidar/las\ntask:\n  classes:\n    roof: [6]\n    ground: [2, 208]\n")
    run_dir = train(str(config), root, "train.max_steps=25", "optimizer.lr=0.02")
    write_survey(root / "val/empty.las", 0)
    lines = infer(run_dir, root / "val", tmp_path / "infer", "task.inference.pictures=true")
    assert lines["empty.las"]["points"] == 0
    before, after = laspy.read(source), laspy.read(tmp_path / "infer" / lines["a.laz"]["outputs"]["labels"])
    for name in set(before.point_format.dimension_names) - {"classification"}:
        assert np.array_equal(after[name], before[name]), name
    assert np.array_equal(after.original_classification, before.classification)
    assert after.vlrs.get("WktCoordinateSystemVlr")[0].string == before.vlrs[0].string

    accuracy = np.mean(after.classification == np.where(before.classification == 6, 6, 2))
    assert accuracy > 0.9
    shutil.rmtree(root / "train")
    assert evaluate(run_dir, tmp_path / "eval")["val"]["accuracy"] == pytest.approx(accuracy, abs=0.01)


@pytest.mark.parametrize("preset", [name for name in presets_in(BUILT_IN_FOLDER) if name.startswith("lidar/")])
def test_presets_build_their_network(preset):
    settings = load_config(preset).task
    with torch.device("meta"):
        network = build_network(settings, len(settings.label_map.names))
    assert type(network).__name__.lower() == settings.model.name
