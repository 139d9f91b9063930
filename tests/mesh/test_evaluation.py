"""Matching, errors and the eval funcs."""

import pickle
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from roma import rotvec_to_rotmat
from scipy.spatial.transform import Rotation

from data.mesh.batches import Samples, collate
from engines import load_config
from funcs.mesh.metrics import align_similarity, match_people
from funcs.mesh.task import MeshTask
from tests.mesh.oracle import truth_as_prediction


def figures(*lefts):
    """Joint sets whose boxes are 10 px squares."""
    return np.array([np.linspace((left, 0), (left + 9, 9), 24) for left in lefts]).reshape(-1, 24, 2)


def test_matching_is_greedy_and_needs_overlap():
    assert match_people(figures(3, 1, 108, 209), figures(0, 100, 200)) == [(1, 0), (2, 1)]  # IoU 2/18 and 1/19
    assert match_people(figures(), figures(0)) == match_people(figures(0), figures()) == []


def test_leaderboard_matching_stops_early():
    big = 30 * figures(10)
    predicted, truth = np.r_[figures(0), big + 60], np.r_[figures(20, 40), big]
    assert match_people(predicted, truth) == [(1, 2)]
    assert match_people(predicted, truth, leaderboard=True) == []  # the first prediction was counted out twice


def test_alignment_undoes_similarities_but_not_mirrors():
    points = np.random.default_rng(0).normal(size=(14, 3))
    moved = 1.7 * Rotation.from_rotvec([1, 2, 0.5]).apply(points) + 3
    np.testing.assert_allclose(align_similarity(moved, points), points, atol=1e-9)
    mirrored, centred = points * (-1, 1, 1), points - points.mean(0)
    turned = Rotation.align_vectors(centred, mirrored - mirrored.mean(0))[0].apply(mirrored - mirrored.mean(0))
    expected = turned * (turned * centred).sum() / (turned**2).sum() + points.mean(0)
    np.testing.assert_allclose(align_similarity(mirrored, points), expected, atol=1e-9)


def make_task(*overrides):
    basics = ["task.model.input_size=168", "task.threshold=0.4", "task.scoring.pictures=0"]
    task = MeshTask(load_config("mesh/smoke", [*basics, *overrides]).task)
    task.device = torch.device("cpu")
    return task


def batch_of(task, name):
    samples = Samples(task.scenes(name), task.framing, task.faces)
    return collate([samples[index] for index in range(len(samples))], task.framing)


def evaluate(task, name, batch, prediction, folder):
    model = task.build_model()
    model.forward = lambda *_: prediction
    func, count = task.eval_func_maps[name](task, name, folder), len(batch.images)
    return func.summarise(func.score(model, batch, range(count)), count)


@pytest.fixture
def smpl_task(smpl_dir, public_root):
    return make_task("task.body=smpl", f"task.smpl_dir={smpl_dir}", f"task.root={public_root}")


def test_truth_scores_perfectly(tmp_path):
    task = make_task("task.synthetic.eval_scenes=15", "task.scoring.pictures=2")
    batch = batch_of(task, "synthetic")
    assert 0 in batch.people_per_image
    metrics = evaluate(task, "synthetic", batch, truth_as_prediction(batch, task.settings.model), tmp_path)
    assert metrics["f1"] == metrics["precision"] == metrics["recall"] == 1
    assert max(metrics[name] for name in ("mpjpe", "pa_mpjpe", "mve", "nmje", "nmve")) < 0.01
    assert metrics["mpjpe_mean_pose"] > 150
    assert len(list(tmp_path.glob("pictures/*.png"))) == 2


def test_a_set_without_people_has_undefined_scores(tmp_path):
    task = make_task("task.synthetic.empty_share=1", "task.scoring.leaderboard=true")
    batch = batch_of(task, "synthetic")
    metrics = evaluate(task, "synthetic", batch, truth_as_prediction(batch, task.settings.model), tmp_path)
    assert metrics["people"] == 0
    assert np.isnan([metrics["f1"], metrics["mpjpe"]]).all()


def test_agora_scores_by_hand(smpl_task, tmp_path):
    batch = batch_of(smpl_task, "agora_validation")  # an adult and a kid; nobody; the same two again
    prediction = truth_as_prediction(batch, smpl_task.settings.model)
    prediction.logits[0, 1, 0] = 20  # a false positive
    prediction.logits[0, 2, -2] = torch.tensor(0.35).logit()  # the second kid passes only the lowest threshold
    batch.people.joints[0, 23, 0] += 0.072  # 3 mm over 24 joints, for one adult
    batch.people.vertices[1, 1::3] += 1  # vertices outside the body's list
    metrics = evaluate(smpl_task, "agora_validation", batch, prediction, tmp_path)
    expected = {"precision": 3 / 4, "recall": 3 / 4, "f1": 3 / 4, "mpjpe": 1, "nmje": 4 / 3, "mve": 0, "people": 4}
    expected |= {"kid_precision": 1 / 2, "kid_recall": 1 / 2, "kid_mpjpe": 0}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=0.005)
    table = metrics["by_threshold"]
    assert [row[table.columns.index("f1")] for row in table.rows] == [8 / 9, 3 / 4, 3 / 4]

    smpl_task.settings.scoring = replace(smpl_task.settings.scoring, leaderboard=True)
    smpl_task.settings.scoring.set_thresholds["agora_validation"] = 0.3
    metrics = evaluate(smpl_task, "agora_validation", batch, prediction, tmp_path)
    assert (metrics["f1"], metrics["nmje"]) == (0.89, metrics["mpjpe"] / 0.89)


def test_3dpw_scores_regressed_joints_against_gendered_truth(smpl_task, smpl, tmp_path):
    batch = batch_of(smpl_task, "3dpw_test")
    prediction = truth_as_prediction(batch, smpl_task.settings.model)
    prediction.translations[..., 2] += 1  # must not leak in through a regressor whose rows sum to 0.999
    metrics = evaluate(smpl_task, "3dpw_test", batch, prediction, tmp_path)
    errors = []
    for gender, pose, shape in zip(("male", "female"), batch.people.poses, batch.people.shapes, strict=True):
        ours, theirs = (smpl[g](rotvec_to_rotmat(pose[None]), shape[None])[0][0] for g in ("neutral", gender))
        gaps = smpl.h36m_regressor @ (ours - theirs)
        errors.append(1000 * (gaps - gaps[0])[[*range(1, 7), 8, *range(10, 17)]].norm(dim=1).mean())
    assert metrics["mpjpe"] == pytest.approx(np.mean(errors), abs=0.01)
    assert metrics["pa_mpjpe"] < 0.1 * metrics["mpjpe"]  # the stand-in genders differ mostly in scale
    assert metrics["recall"] == 1
    assert not {"precision", "f1", "nmje"} & set(metrics)


def test_agora_submission(smpl_task, tmp_path):
    batch, labelled = batch_of(smpl_task, "agora_test"), batch_of(smpl_task, "bedlam_validation_6fps")
    prediction = truth_as_prediction(labelled, smpl_task.settings.model)
    prediction.logits[0, 0] = -20
    prediction.logits[0, 1, -1] = 30
    metrics = evaluate(smpl_task, "agora_test", batch, prediction, tmp_path)
    with zipfile.ZipFile(tmp_path / metrics["submission"]) as archive:
        assert archive.namelist() == [f"predictions/scene.v2_1280x720_personId_{index}.pkl" for index in (0, 1)]
        blob = archive.read(archive.namelist()[0])
    assert b"numpy._core" not in blob
    entry = pickle.loads(blob)
    shapes = {"transl": (1, 3), "betas": (1, 10), "global_orient": (1, 1, 3), "body_pose": (1, 23, 3)}
    assert {name: value.shape for name, value in entry["params"].items()} == shapes
    np.testing.assert_allclose(entry["params"]["body_pose"][0], labelled.people.poses[2, 1:], atol=1e-5)
    joints = labelled.people.joints[2, :24].numpy()
    expected = 1920 * 3**0.5 * joints[:, :2] / joints[:, 2:] + np.array([84, 47]) * 3840 / 168
    np.testing.assert_allclose(entry["joints"], expected, atol=0.05)
    assert len(list(tmp_path.glob("*/predictions.zip"))) == 3
