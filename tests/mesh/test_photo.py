"""mesh/photo and what it shares with SAT-HMR. Only the last tests need the pretrained models."""

import hashlib
import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import engines
from benchmarks.mesh_video import knee_angles, score_clip
from data.mesh.coco import CocoKeypoints
from data.mesh.own_sets import open_own_set
from data.mesh.synthetic import Synthetic, SyntheticScenes, looks_rendered
from engines import Engine, UserError
from engines.errors import InputError
from engines.main import main
from funcs.mesh.keypoint_scores import correct_joints
from funcs.mesh.photo import fetch, pipeline
from funcs.mesh.photo.crop_search import search
from funcs.mesh.photo.crop_voting import Look, judged
from funcs.mesh.photo.crops import Picture, apply, inverse, to_image
from funcs.mesh.photo.pose_models import PoseModel
from models.mesh.keypoints import BODY_JOINTS, LIMBS, NAMES, Keypoints
from models.mesh.tflite_graph import Graph


@pytest.fixture(scope="module")
def scene(anny):
    return SyntheticScenes(Synthetic(width=300, height=200, most_people=1, empty_share=0), "synthetic", anny)[0]


@pytest.fixture(scope="module")
def truth(scene):
    return Keypoints(scene.people.joint_pixels()[0, BODY_JOINTS].numpy(), np.ones(23), 0.9)


@pytest.fixture
def oracle(monkeypatch, truth):
    """The route's two pretrained models, replaced by ones that know the scene."""

    class Detector(torch.nn.Module):
        def forward(self, image, size, threshold):
            return truth.box[None], np.array([0.99])

    class Pose(torch.nn.Module):
        def find(self, picture, boxes, looks):
            return [truth] * len(boxes)

        def follow(self, picture, expected, mirrored, outline):
            return truth

    monkeypatch.setattr(pipeline, "Detector", lambda name: Detector())
    monkeypatch.setattr(pipeline, "BlazePose", lambda name, folder: Pose())


def write_coco(folder, scene, truth, names=NAMES[:17]):
    Image.fromarray(scene.image).save(folder / "a.png")
    points = [[*truth.pixels[NAMES.index(name)].tolist(), 2] for name in names]
    box = [*truth.box[:2].tolist(), *(truth.box[2:] - truth.box[:2]).tolist()]
    contents = {
        "images": [{"id": 7, "file_name": "a.png", "width": 300, "height": 200}],
        "categories": [{"id": 3, "keypoints": list(names)}],
        "annotations": [{"image_id": 7, "category_id": 3, "keypoints": np.ravel(points).tolist(), "bbox": box}],
    }
    (folder / "studio.json").write_text(json.dumps(contents))
    return folder / "studio.json"


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("radius", [20, 300])
def test_a_crop_shows_a_point_where_its_transform_says(radius, mirrored):
    pixels = np.zeros((600, 800, 3), np.uint8)
    pixels[290:310, 402:414] = 255
    affine = to_image(np.array([[400, 305], [400 + 0.6 * radius, 305 - 0.8 * radius]]), 128, mirrored)
    crop = Picture(Image.fromarray(pixels)).cut(affine, 128, np.array([0, 0, 800, 600]))[0, 0].numpy()
    centre = [np.average(np.arange(128) + 0.5, weights=crop.sum(axis)) for axis in (0, 1)]
    assert centre == pytest.approx(apply(inverse(affine), np.array([408, 300])), abs=0.1)


def test_the_search_finds_someone_upside_down_once_and_keeps_its_budget(truth):
    picture, middle, taken = Picture(Image.new("RGB", (300, 200))), (truth.box[:2] + truth.box[2:]) / 2, []
    inverted, radius = 2 * middle - truth.pixels, np.array([0, 0.55 * (truth.box[3] - truth.box[1])])

    def look(picture, box, crop, mirrored, outline):
        taken.append(crop)
        if crop[1, 1] > crop[0, 1]:
            return judged(
                Look(inverted, np.full(23, 0.8), np.zeros(12), np.array([middle, middle + radius])), crop, box, picture
            )
        return judged(Look(truth.pixels, np.full(23, 0.4), np.zeros(12), crop), crop, box, picture)

    found = search(look, picture, np.array([truth.box, truth.box + 1]), 24)
    assert len(taken) == 24
    assert [np.allclose(seen.pixels, inverted, atol=0.5) for seen in found if seen and seen.score > 0.5] == [True]


@pytest.mark.parametrize(("pads", "padding"), [([1, 1], 1), ([0, 1], 1), ([0, 0], 0)])
def test_a_graph_pads_as_tensorflow_does(pads, padding):
    rng = np.random.default_rng(0)
    image, kernels = rng.random((8, 8, 2), np.float32), rng.random((1, 3, 3, 2), np.float32)
    options = {"Padding": padding, "StrideH": 2, "StrideW": 2, "FusedActivationFunction": 3}
    operations = [("PAD", [0, 1], 2, {}), ("CONV_2D", [2, 3, 4], 5, options)]
    constants = {1: np.array([[0, 0], pads, pads, [0, 0]]), 3: kernels, 4: np.float32([2])}
    (result,) = Graph(operations, constants, {2: (), 5: (1, 4, 4, 1)}, 0, [5])(
        torch.tensor(image).permute(2, 0, 1)[None], [0]
    )
    padded = np.pad(image, [pads if padding else (0, 1)] * 2 + [(0, 0)])  # "same" puts the odd pixel last
    sums = [[(padded[y : y + 3, x : x + 3] * kernels[0]).sum() for x in range(0, 8, 2)] for y in range(0, 8, 2)]
    np.testing.assert_allclose(result[0, 0], np.clip(np.add(sums, 2), 0, 6), rtol=1e-5)


def test_pck_matches_one_to_one_and_counts_the_missed():
    points = np.tile([[50.0, 50]], (17, 1))
    people = [{"keypoints": np.c_[points + x, np.arange(17) < 15], "bbox": [0, 0, 40, 100]} for x in (0, 4)]
    found = points.copy()
    found[5] += (9.9, 0)
    found[6] -= (10.1, 0)
    right, labelled = correct_joints(found[None], people)
    assert right.sum(1).tolist() == [9, 0] and labelled.sum() == 20 and not right[0, 1]


def test_keypoints_are_read_by_name_and_scored(tmp_path, scene, truth, oracle):
    path = write_coco(tmp_path, scene, truth, NAMES[:17][::-1])
    scores = Engine("mesh/photo", "eval", run_dir=tmp_path / "run", overrides=[f"task.root={tmp_path}"]).eval()[
        "studio"
    ]
    assert (scores["pck"], scores["people"], scores["ghosts"]) == (1, 1, 0) and scores["oks_ap"] > 0.99
    Image.new("RGB", (150, 100)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="labels it at 300×200"):
        CocoKeypoints(path)[0]


def test_the_focal_length_is_the_users_else_exifs_else_the_default(tmp_path, scene, oracle):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 72
    Image.fromarray(scene.image).save(tmp_path / "a.jpg", exif=exif)
    usual, told = engines.load("mesh/photo"), engines.load("mesh/photo", ["task.inference.focal_length=900"])
    lines = [told.predict(tmp_path / "a.jpg"), usual.predict(tmp_path / "a.jpg"), usual.predict(scene.image)]
    found = [(line["focal_length"], line["focal_length_from"]) for line in lines]
    assert found == [(900, "setting"), (600, "exif"), (259.8, "default")]


@pytest.mark.parametrize("metres", [0.8, 1.95])
def test_a_known_height_sets_size_and_distance(tmp_path, scene, truth, oracle, anny, metres):
    line = engines.load("mesh/photo", [f"task.inference.height={metres}"]).predict(scene.image, tmp_path)
    saved = np.load(tmp_path / line["outputs"]["people"])
    at_rest = anny["neutral"](torch.eye(3).expand(1, 24, 3, 3), torch.tensor(saved["shapes"]))[0]
    assert np.ptp(at_rest[0, :, 1].numpy()) == pytest.approx(metres, abs=0.005)
    assert np.abs(saved["joints_2d"][0, BODY_JOINTS[LIMBS]] - truth.pixels[LIMBS]).mean() < 3


def test_numbered_frames_are_one_clip_once_their_rate_is_given(tmp_path, scene, oracle):
    (tmp_path / "in").mkdir()
    for name in ("shot_8.png", "shot_9.png", "shot_10.png", "shot_12.png", "cover.png"):
        Image.fromarray(scene.image).save(tmp_path / "in" / name)
    apart = engines.load("mesh/photo", ["task.inference.overlay=false"]).predict(tmp_path / "in")
    assert [line["input"] for line in apart if "frame_rate" in str(line.get("warnings"))] == ["shot_8.png"]

    predictor = engines.load("mesh/photo", ["task.inference.video.frame_rate=10"])
    cover, clip = predictor.predict(tmp_path / "in", tmp_path / "out")
    saved = np.load(tmp_path / "out" / clip["outputs"]["people"])
    assert (cover["input"], clip["input"]) == ("cover.png", "shot_#.png") and "bvh_0" in clip["outputs"]
    assert saved["frames"].tolist() == [8, 9, 10, 12] and saved["times"] == pytest.approx([0, 0.1, 0.2, 0.4])
    Image.new("RGB", (30, 20)).save(tmp_path / "in/shot_11.png")
    with pytest.raises(InputError, match=r"shot_11\.png is 30×20"):
        predictor.predict(tmp_path / "in")


def test_results_become_a_set_for_sat_hmr(tmp_path, scene, truth, oracle, anny, capsys):
    photos, results, target = tmp_path / "photos", tmp_path / "results", tmp_path / "sets/train.jsonl"
    photos.mkdir()
    Image.fromarray(scene.image).save(photos / "a.png")
    (photos / "broken.png").write_text("")
    line, _ = Engine("mesh/photo", "infer", input_dir=photos, output_dir=results, run_dir=tmp_path).infer()
    assert set(line["outputs"]) == {"people", "overlay", "meshes"} and not line["people"][0]["unsure"]
    saved = np.load(results / line["outputs"]["people"])
    assert saved["joint_confidences"].shape == (1, 45)
    np.testing.assert_allclose(saved["joints_2d"][0, BODY_JOINTS], truth.pixels, atol=4)

    command = ["mesh", "labels", str(photos), str(results), str(target)]
    assert main(command) == 0 and "1 model-labelled people in 1 photos. Left out: 1 input" in capsys.readouterr().out
    np.testing.assert_allclose(open_own_set(target, anny)[0].people.joint_pixels(), saved["joints_2d"], atol=0.01)
    target.write_text(target.read_text().replace("model-labelled", "corrected"))
    assert main(command) == 2 and "--overwrite" in capsys.readouterr().err


def test_only_rendered_scenes_look_rendered(anny, scene):
    scenes = SyntheticScenes(Synthetic(empty_share=0.1), "synthetic", anny)
    assert all(looks_rendered(scenes[index].image) for index in range(30))
    noise = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    others = (noise, noise[..., [0, 0, 0]], np.zeros_like(noise), scene.image[..., [1, 2, 0]] // 2)
    assert not any(looks_rendered(np.asarray(Image.fromarray(other).resize((168, 112)))) for other in others)


def test_missing_models_name_the_command(tmp_path):
    with pytest.raises(UserError, match="stepkeel mesh fetch"):
        engines.load("mesh/photo", [f"task.keypoints.folder={tmp_path}"])
    (tmp_path / fetch.FULL).write_bytes(b"an error page")
    with pytest.raises(UserError, match="not a whole TensorFlow Lite model"):
        engines.load("mesh/photo", [f"task.keypoints.folder={tmp_path}"])


def test_fetch_keeps_only_files_with_the_right_hash(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(fetch.SHA256, fetch.FULL, hashlib.sha256(b"right").hexdigest())
    sources = (
        ("first", tuple(fetch.SHA256), lambda scratch: dict.fromkeys(fetch.SHA256, b"wrong")),
        ("second", (fetch.FULL,), lambda scratch: {fetch.FULL: b"right"}),
    )
    monkeypatch.setattr(fetch, "_SOURCES", sources)
    assert main(["mesh", "fetch", str(tmp_path)]) == 0
    assert re.search(r"mesh/photo is ready.*pose_landmark_heavy.*SHA-256", capsys.readouterr().out)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*.tflite")} == {fetch.FULL: b"right"}
    monkeypatch.setattr(fetch, "_SOURCES", sources[:1])
    assert main(["mesh", "fetch", str(tmp_path / "other")]) == 2


def test_a_transformers_pose_model_is_read_from_a_folder(tmp_path, scene):
    from transformers import VitPoseBackboneConfig, VitPoseConfig, VitPoseForPoseEstimation, VitPoseImageProcessorPil

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "out_indices": [1]}
    labels = dict(enumerate(name.replace("left_", "L_").replace("right_", "R_") for name in NAMES[:17][::-1]))
    network = VitPoseForPoseEstimation(VitPoseConfig(backbone_config=VitPoseBackboneConfig(**sizes), id2label=labels))
    network.save_pretrained(tmp_path)
    VitPoseImageProcessorPil().save_pretrained(tmp_path)
    model, heatmaps = PoseModel(str(tmp_path)).eval(), torch.zeros(1, 17, 64, 48)
    for channel in range(17):  # down the middle of the crop
        heatmaps[0, channel, 15 + 2 * channel : 18 + 2 * channel, 23:26] = 0.4
        heatmaps[0, channel, 16 + 2 * channel, 24] = 0.9
    model.network.head.register_forward_hook(lambda *_: heatmaps)
    with torch.no_grad():
        (seen,) = model.find(Picture(Image.fromarray(scene.image)), np.array([[100.0, 40, 160, 160]]), 1)
    assert seen.pixels[:17, 0] == pytest.approx(131, abs=2) and (np.diff(seen.pixels[:17, 1]) < 0).all()
    assert seen.confidences.tolist() == [1] * 17 + [0] * 6


@pytest.fixture(scope="module")
def pretrained(shared_data):
    if not fetch.is_genuine(fetch.default_folder() / fetch.FULL):
        pytest.skip("run `stepkeel mesh fetch`")
    return engines.load("mesh/photo", device="cpu")


def test_real_photos(pretrained, shared_data, tmp_path):
    photos = CocoKeypoints(shared_data / "people/coco/person_keypoints.json")
    for index in (6, 30):
        shutil.copy(photos.folder / photos.sample_name(index), tmp_path)
    empty, line = pretrained.predict(tmp_path, tmp_path / "out")
    assert empty["people"] == [] and len(line["people"]) == 1 and not looks_rendered(np.asarray(photos[30].image))
    pixels = np.load(tmp_path / "out" / line["outputs"]["people"])["joints_2d"][:, BODY_JOINTS[:17]]
    assert correct_joints(pixels, photos[30].people)[0].sum() >= 11


def test_real_people_who_are_cut_off_stand_and_a_baby_is_unsure(pretrained, shared_data, tmp_path):
    for name, is_baby in (("000000368402.jpg", False), ("000000012448.jpg", True)):
        line = pretrained.predict(shared_data / "people/coco/images" / name, tmp_path)
        saved = np.load(tmp_path / line["outputs"]["people"])
        assert saved["unsure"][0] == is_baby and not saved["joint_confidences"][0, [4, 5, 7, 8]].any()
        assert knee_angles(saved["joints_3d"][:1, BODY_JOINTS[LIMBS]]).max() < 30


def test_a_real_clip(pretrained, shared_data, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained.task.settings.inference.video, "end", 0.2)
    line = pretrained.predict(shared_data / "people/video/one_cam1.mp4", tmp_path)
    truth = np.load(shared_data / "people/video/one_cam1.truth.npz")
    scores = score_clip(np.load(tmp_path / line["outputs"]["people"]), truth)
    assert scores["same_id"] == 1 and scores["pa_mpjpe"] < 100 and scores["tilt"] < 8 and scores["off_floor"] < 0.1
