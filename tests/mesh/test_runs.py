"""The recipe through the engine."""

import json
import re

import numpy as np
import pytest
import trimesh
from PIL import Image

import engines
from data.mesh.augmentation import Augmentation
from data.mesh.batches import Framing, Samples
from data.mesh.coco import CocoKeypoints
from data.mesh.public_sets import LAYOUTS
from data.mesh.scenes import pose_people
from data.mesh.synthetic import Synthetic, SyntheticScenes
from engines import Engine, UserError, load_config
from funcs.mesh.keypoint_scenes import KeypointScenes
from models.mesh.keypoints import BODY_JOINTS, MIRRORED, NAMES, Keypoints
from tests.mesh.test_photo import write_coco
from tests.mesh.test_video import write_video


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    """Trained on nothing but empty scenes."""
    folder = tmp_path_factory.mktemp("mesh") / "run"
    Engine(
        load_config("mesh/smoke", ["train.max_steps=2", "task.synthetic.empty_share=1"]), "train", run_dir=folder
    ).train()
    return folder


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 500, 3), np.uint8)).save(tmp_path / "a.b.JPG")
    return tmp_path / "a.b.JPG"


def predict(run_dir, photo, folder, *overrides):
    line = engines.load(run_dir, ["task.threshold=0", *overrides]).predict(photo, folder)
    return line, dict(np.load(folder / line["outputs"]["people"]))


@pytest.mark.parametrize("mesh_format", ["glb", "obj"])
def test_outputs_agree_with_each_other_in_original_pixels(run_dir, photo, tmp_path, anny, mesh_format):
    line, saved = predict(run_dir, photo, tmp_path, f"task.inference.mesh_format={mesh_format}")
    assert line["outputs"]["overlay"] == "a.b.JPG.overlay.png"
    np.testing.assert_allclose([person["box"] for person in line["people"]], saved["boxes"], atol=0.06)
    assert [person["confidence"] for person in line["people"]] == pytest.approx(
        -np.sort(-saved["confidences"]), abs=1e-4
    )
    np.testing.assert_allclose(saved["intrinsics"], [[433, 0, 250], [0, 435.7, 150.5], [0, 0, 1]], atol=0.1)
    people = pose_people(anny, *(saved[key] for key in ("poses", "shapes", "translations", "intrinsics")))
    np.testing.assert_allclose(people.joints, saved["joints_3d"], atol=1e-4)
    np.testing.assert_allclose(people.joint_pixels(), saved["joints_2d"], atol=0.05)
    scene = trimesh.load_scene(
        tmp_path / line["outputs"]["meshes"], process=False, split_objects=True, group_material=False
    )
    assert len(scene.geometry) == 4
    np.testing.assert_allclose(scene.geometry["person_3"].vertices * (1, -1, -1), people.vertices[3], atol=1e-4)
    assert re.search(rb"NORMAL|\nvn ", (tmp_path / line["outputs"]["meshes"]).read_bytes())


def test_a_known_height_resizes_the_largest_person_along_their_ray(run_dir, photo, tmp_path):
    _, assumed = predict(run_dir, photo, tmp_path)
    _, known = predict(run_dir, photo, tmp_path, "task.inference.height=1.2")
    ratios = known["joints_3d"][:, 0] / assumed["joints_3d"][:, 0]
    np.testing.assert_allclose(np.sort(ratios, 0), [[1.2 / 1.74] * 3, *[[1] * 3] * 3], atol=0.02)


def test_a_known_focal_length_changes_depth_and_keeps_the_root_pixel(run_dir, photo, tmp_path):
    _, assumed = predict(run_dir, photo, tmp_path)
    for override in ("task.inference.fov=90", "task.inference.focal_length=250"):
        _, known = predict(run_dir, photo, tmp_path, override)
        assert known["intrinsics"][0, 0] == pytest.approx(250)
        np.testing.assert_allclose(known["joints_2d"][:, 0], assumed["joints_2d"][:, 0], atol=1e-2)
        np.testing.assert_allclose(known["joints_3d"][:, 0, 2], assumed["joints_3d"][:, 0, 2] / 3**0.5, rtol=1e-5)


def test_folder_with_nobody_and_odd_files(run_dir, photo, tmp_path_factory):
    Image.new("LA", (1, 700)).save(photo.with_name("sliver.png"))
    photo.with_name("broken.jpg").write_text("not an image")
    output = tmp_path_factory.mktemp("out")
    engine = Engine(
        None, "infer", run_dir=run_dir, input_dir=photo.parent, output_dir=output, overrides=["task.threshold=1"]
    )
    first, broken, sliver = engine.infer()
    assert first["people"] == sliver["people"] == []
    assert set(first["outputs"]) == {"people", "overlay"}
    assert np.load(output / first["outputs"]["people"])["joints_2d"].shape == (0, 45, 2)
    assert "not a readable image" in broken["error"]


def test_a_mannequin_model_refuses_other_pictures(run_dir, photo):
    predictor = engines.load(run_dir, ["task.any_picture=false"])
    assert "people" in predictor.predict(run_dir / "samples/synthetic_00000.png")
    with pytest.raises(UserError, match="only on rendered mannequins"):
        predictor.predict(photo)


def test_when_told_to_go_on_it_warns_and_takes_videos(run_dir, photo, tmp_path):
    predictor = engines.load(run_dir, ["task.threshold=0"])
    sample, other = predictor.predict([run_dir / "samples/synthetic_00000.png", photo])
    assert "warnings" not in sample and "mesh/photo" in other["warnings"][0]
    line = predictor.predict(write_video(tmp_path / "a.mp4", [0, 0.04, 0.08]), tmp_path)
    assert line["frames"] == 3 and len(line["warnings"]) == 1 and {"animation", "bvh_0"} < set(line["outputs"])
    assert set(np.load(tmp_path / line["outputs"]["people"])["frames"]) == {0, 1, 2}


def test_a_coco_file_is_evaluated_by_name(run_dir, tmp_path, anny):
    scene = SyntheticScenes(Synthetic(width=300, height=200, empty_share=0), "synthetic", anny)[0]
    write_coco(tmp_path, scene, Keypoints(scene.people.joint_pixels()[0, BODY_JOINTS].numpy(), np.ones(23), 1))
    overrides = [f"task.root={tmp_path}", "task.eval_sets=[studio]", "task.threshold=1"]
    scores = Engine(None, "eval", run_dir=run_dir, overrides=overrides).eval()["studio"]
    assert (scores["people"], scores["pck"], scores["oks_ap"]) == (1, 0, 0)


@pytest.mark.parametrize("flip", [0, 1])
def test_a_coco_files_labels_are_the_2d_targets(tmp_path, anny, flip):
    scene = SyntheticScenes(Synthetic(width=300, height=200, empty_share=0), "synthetic", anny)[0]
    pixels = scene.people.joint_pixels()[0, BODY_JOINTS].numpy() + np.random.default_rng(0).normal(0, 3, (23, 2))
    names = [name for name in NAMES[:17] if name != "left_wrist"]
    scenes = KeypointScenes(CocoKeypoints(write_coco(tmp_path, scene, Keypoints(pixels, np.ones(23), 1), names)), True)
    mirror = Augmentation(rotation=0, zoom=[1, 1], flip=flip, occlusion=0)
    sample = Samples(scenes, Framing(300, 56, 28), anny["neutral"].faces.numpy(), mirror)[0]
    labelled = [NAMES.index(name) for name in names]
    joints = [BODY_JOINTS[MIRRORED[point] if flip else point] for point in labelled]
    assert sample.in_frame[0].nonzero().flatten().tolist() == sorted(joints)
    expected = (300, 0) + pixels[labelled] * (-1, 1) if flip else pixels[labelled]
    np.testing.assert_allclose(sample.scene.people.joint_pixels()[0, joints], expected, atol=1e-2)


@pytest.mark.parametrize("body", ["anny", "smpl"])
def test_a_coco_file_is_trained_on(tmp_path, anny, smpl_dir, body):
    scene = SyntheticScenes(Synthetic(width=300, height=200, empty_share=0), "synthetic", anny)[0]
    write_coco(tmp_path, scene, Keypoints(scene.people.joint_pixels()[0, BODY_JOINTS].numpy(), np.ones(23), 1))
    sets = [f"task.root={tmp_path}", "task.train_sets=[studio]", "task.eval_sets=[]", "log.every_steps=1"]
    bodies = ["task.body=smpl", f"task.smpl_dir={smpl_dir}"] * (body == "smpl")
    Engine("mesh/smoke", run_dir=tmp_path / "run", overrides=[*sets, *bodies, "train.max_steps=1"]).train()
    logged = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    terms = {key.rpartition("/")[2]: value for key, value in logged.items()}
    assert terms["j2ds"] > 0 and bool(terms.get("poses")) == (body == "anny")
    Image.fromarray(255 - scene.image).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="content of its files"):
        Engine("mesh/smoke", run_dir=tmp_path / "run", overrides=[*sets, *bodies, "train.max_steps=2"]).train()


@pytest.mark.parametrize("variant", ["task.model.scale_adaptive=false", "task.train_weights=[3,1,1,1,1,1,1,1]"])
def test_public_sets_train_and_evaluate(smpl_dir, public_root, tmp_path, variant):
    evaluated = ["agora_validation", "bedlam_validation_6fps", "3dpw_test", "agora_test"]
    overrides = [
        *("task.body=smpl", f"task.smpl_dir={smpl_dir}", f"task.root={public_root}", "task.scoring.pictures=0"),
        *("train.max_steps=2", "train.batch_size=7", variant),
        f"task.train_sets={json.dumps([name for name in LAYOUTS if 'train' in name])}",
        f"task.eval_sets={json.dumps(evaluated)}",
    ]
    Engine(load_config("mesh/smoke", overrides), "train", run_dir=tmp_path).train()
    results = Engine(None, "eval", run_dir=tmp_path).eval()
    assert [results[name]["people"] for name in evaluated[:3]] == [4, 4, 2]
    assert (tmp_path / "eval/agora_test" / results["agora_test"]["submission"]).is_file()
    assert engines.load(tmp_path).model.mean_shape.tolist() == pytest.approx([0.1] * 10)


def test_own_set_is_evaluated_by_name(run_dir, photo, tmp_path):
    person = {"pose": [3.14, *[0] * 71], "shape": [0] * 10, "translation": [0, 0, 4]}
    line = {"image": photo.name, "intrinsics": [[400, 0, 250], [0, 400, 150], [0, 0, 1]], "people": [person]}
    (tmp_path / "studio.jsonl").write_text(json.dumps(line))
    overrides = [f"task.root={tmp_path}", "task.eval_sets=[studio]"]
    assert Engine(None, "eval", run_dir=run_dir, overrides=overrides).eval()["studio"]["people"] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.model.input_size=100"], "multiple of 56, such as 112"),
        (["task.inference.fov=50", "task.inference.focal_length=900"], "set only one"),
        (["task.smpl_dir=."], "task.body=smpl"),
        (["task.root=.", "task.train_sets=[agora_train]"], "labelled with SMPL"),
        (["task.root=.", "task.train_sets=[agora]"], "no set 'agora'.*agora_train"),
    ],
)
def test_mistakes_name_their_fix(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        Engine(load_config("mesh/smoke", overrides), "train", run_dir=tmp_path).train()
