import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, jaccard_score

import engines
from data.formats import las
from data.fusion import scene_views
from data.fusion.batch_files import BatchFiles
from data.fusion.options import PrepareOptions
from data.fusion.splits import split_files
from engines import Engine, Task, UserError, load_config
from engines.errors import InputError
from engines.held_out import HeldOut
from engines.runtime.storage import read_json_lines
from funcs.fusion.evaluation import FusionScores
from funcs.fusion.prepare import prepare_scenes
from models.fusion.weighting import ViewMlp
from tests.fusion.builders import TINY, batch, engine, field_scene, save
from tests.support.processes import assert_same_weights, run

UNEVEN = (7, 90, 33, 1, 58)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("batches")
    save(root / "train", *(batch(seed, 200) for seed in range(6)))
    save(root / "val", *(batch(10 + size, size) for size in UNEVEN))
    return root


@pytest.fixture(scope="module")
def trained(root, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("run")
    engine("train", root, run_dir, "train.epochs=11", "eval.every_epochs=8", "optimizer.lr=0.03").train()
    return run_dir


def training(root, run_dir, *overrides):
    return "--mode", "train", "--config", "fusion/scenes", "--run_dir", run_dir, f"task.root={root}", *TINY, *overrides


def test_it_learns_which_view_to_trust(trained):
    metrics = Engine(None, "eval", run_dir=trained).eval()["val"]
    assert metrics["miou"] > metrics["miou_mean"] + 0.12


def test_checkpoints_keep_the_cues_their_statistics_and_a_validated_last_epoch(root, trained):
    predictor = engines.load(trained)
    cues = torch.cat([file["visibility"][file["mask"]] for file in map(torch.load, root.glob("train/*.pt"))])
    torch.testing.assert_close(predictor.model.cue_mean, cues.mean(0))
    torch.testing.assert_close(predictor.model.cue_std, cues.std(0, correction=0))
    assert predictor.config.task.cues == ["angle", "distance", "contrast", "sharpness", "snr", "saturation"]
    assert (trained / "eval_history/epoch_10_step_66/val/metrics.json").is_file()


def test_the_model_name_builds_that_model_or_is_refused(root, tmp_path):
    job = engine("train", root, tmp_path, "train.max_steps=1", "task.cues=[snr]", preset="fusion/mlp")
    job.train()
    assert isinstance(job.model.scorer, ViewMlp)
    with pytest.raises(UserError, match=r"task\.model"):
        load_config("fusion/scenes", ["task.model=perceptron"])


def test_one_and_two_ranks_agree_on_five_uneven_files(trained, tmp_path):
    alone = Engine(None, "eval", run_dir=trained, output_dir=tmp_path / "1").eval()["val"]
    run("--mode", "eval", "--run_dir", trained, "--output_dir", tmp_path / "2", ranks=2)
    together = json.loads((tmp_path / "2/val/metrics.json").read_text())
    assert together.pop("loss") == pytest.approx(alone.pop("loss"))
    assert together == alone
    assert together["scored_points"] == sum(batch(10 + size, size)["mask"].any(1).sum() for size in UNEVEN)


def test_the_loss_is_per_labelled_point_however_files_are_split(tmp_path):
    """On two ranks, which also validate with baselines. One file has no label at all."""
    parts = [batch(seed, size) for seed, size in enumerate((10, 80, 30, 50))]
    parts[0]["target"][:], parts[1]["target"][5:] = 255, 255
    whole = batch(
        **{key: torch.cat([part[key] for part in parts]) for key in ("visibility", "logits", "mask", "target")}
    )
    for name, files in (("parts", parts), ("whole", [whole])):
        save(tmp_path / name / "train", *files)
        save(tmp_path / name / "val", batch(9))
    settings = ["train.max_steps=3", "optimizer.name=sgd", "optimizer.lr=0.5"]
    engine("train", tmp_path / "whole", tmp_path / "a", *settings).train()
    accumulated = ["train.batch_size=4", "train.micro_batch_size=1"]
    output = run(*training(tmp_path / "parts", tmp_path / "b", *settings, *accumulated), ranks=2).output
    assert_same_weights(tmp_path / "a", tmp_path / "b", atol=1e-6)
    assert "miou_vote" in output
    losses = [read_json_lines(tmp_path / name / "metrics.jsonl")[-1]["loss"] for name in "ab"]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def log_reads(log):
    read = BatchFiles.__getitem__

    def logged(self, index):
        if torch.utils.data.get_worker_info() and self.paths[index].parent.name == "train":
            with log.open("a") as file:
                print(self.paths[index].stem, file=file)
        return read(self, index)

    BatchFiles.__getitem__ = logged


@pytest.mark.parametrize("fresh", [True, False])
def test_workers_see_a_fresh_file_subset_each_epoch_when_asked(root, tmp_path, fresh):
    subset = ["task.train_limit_files=2", f"task.randomize_train_limit_each_epoch={fresh}"]
    command = training(root, tmp_path / "run", *subset, "train.epochs=4", "train.num_workers=1", "eval.every_epochs=4")
    run(*command, before=partial(log_reads, tmp_path / "reads"))
    epochs = {frozenset(pair) for pair in np.loadtxt(tmp_path / "reads", int).reshape(4, 2).tolist()}
    assert all(len(files) == 2 for files in epochs)
    assert len(epochs) > 1 if fresh else epochs == {frozenset({0, 1})}


def held_out(root):
    files = split_files(root, {}, new_task().hold_out)
    return files["train"], files["val"]


def new_task():
    task = Task()
    task.held_out = HeldOut({})
    return task


@pytest.mark.parametrize("start", [0, 2])
def test_fallback_validation_keeps_a_tile_on_one_side(tmp_path, start):
    names = [f"tile_{index // 2}" for index in range(6)] + [["tile_2", "tile_3"], "tile_3"]
    paths = save(tmp_path / "train", *(batch(seed, 2, tile_name=name) for seed, name in enumerate(names)))
    for path in paths[:start]:
        path.unlink()
    train, val = held_out(tmp_path)
    assert val in (paths[:2], paths[2:4], paths[4:]) and sorted(train + val) == paths[start:]


def test_fallback_validation_keeps_copies_under_other_names_together(tmp_path):
    paths = save(tmp_path / "train", *(batch(index // 2, tile_name=f"tile_{index}") for index in range(6)))
    assert held_out(tmp_path)[1] in (paths[:2], paths[2:4], paths[4:])


def test_fallback_validation_within_one_tile_takes_five_percent_of_the_files(tmp_path):
    for count in (1, 2, 40):
        save(tmp_path / f"{count}/train", *(batch(seed, 1, tile_name="one") for seed in range(count)))
    assert [len(held_out(tmp_path / str(count))[1]) for count in (2, 40)] == [1, 2]
    with pytest.raises(InputError, match="only training file"):
        held_out(tmp_path / "1")


def test_a_mistyped_validation_folder_does_not_trigger_the_fallback(root, tmp_path):
    with pytest.raises(InputError, match=r"task\.split_roots\.val"):
        split_files(root, {"val": str(root / "vall")}, None)
    shutil.copytree(root / "train", tmp_path / "train")
    shutil.copytree(root / "val", tmp_path / "vlaid")
    with pytest.raises(InputError, match="has some in vlaid/"):
        split_files(tmp_path, {}, None)
    assert len(split_files(tmp_path, {"val": str(tmp_path / "vlaid")}, None)["val"]) == 5
    (tmp_path / "vlaid").rename(tmp_path / "Validation")
    assert len(split_files(tmp_path, {}, None)["val"]) == 5


def test_metrics_match_scikit_learn_and_ignore_stored_baselines(tmp_path):
    contents = batch(points=500, classes=4)
    save(tmp_path / "val", contents | {"miou_mean": 1.0, "pred_mean": contents["target"]})
    metrics = engine("eval", tmp_path, tmp_path / "run", "task.ignore_labels=[3]", preset="fusion/mean").eval()["val"]
    truth, seen = contents["target"], contents["mask"].any(1)
    guess, labelled = contents["logits"].float().sum(1).argmax(1).masked_fill(~seen, 255), truth != 3
    macro, scored = {"labels": [0, 1, 2], "average": "macro"}, labelled & seen
    assert (
        metrics["miou"] == metrics["miou_mean"] == pytest.approx(jaccard_score(truth[scored], guess[scored], **macro))
    )
    assert metrics["mf1"] == pytest.approx(f1_score(truth[scored], guess[scored], **macro))
    assert metrics["miou_all_points"] == pytest.approx(jaccard_score(truth[labelled], guess[labelled], **macro))
    assert metrics["coverage"] == pytest.approx(seen.float().mean().item())
    assert metrics["miou_oracle"] == 1


def test_evaluation_keeps_no_predictions_beyond_its_picture(trained, tmp_path):
    predictor = engines.load(trained)
    views = predictor.task.eval_sets()["val"].dataset[1]
    totals = FusionScores(predictor.task, "val", tmp_path).score(predictor.model, [views], [1000])
    assert totals["picture"] == [] and max(np.prod(np.shape(total)) for total in totals.values()) == 16


def test_scenes_train_directly_and_other_scenes_evaluate_apart(tmp_path):
    field_scene(tmp_path / "field")
    field_scene(tmp_path / "other", points=105)
    small_files = "task.prepare.points_per_file=100"
    for steps in (2, 4):
        engine("train", tmp_path / "field", tmp_path / "run", small_files, f"train.max_steps={steps}").train()
    results = Engine(None, "eval", run_dir=tmp_path / "run", overrides=[f"task.root={tmp_path / 'other'}"]).eval()
    assert (results["val"]["scored_points"], results["val"]["miou"]) == (100, 1)
    assert Engine(None, "eval", run_dir=tmp_path / "run").eval()["val"]["num_samples"] == 1


def test_a_run_on_scenes_knows_them_by_content_and_its_held_out_files_by_name(tmp_path, monkeypatch):
    field_scene(tmp_path / "sites/field")
    run_dir, small_files = tmp_path / "run", "task.prepare.points_per_file=100"
    engine("train", tmp_path / "sites", run_dir, small_files, "train.max_steps=1").train()
    before = Engine(None, "eval", run_dir=run_dir).eval()["val"]

    # Elsewhere, where the cues round differently.
    sites, cues = shutil.copytree(tmp_path / "sites", tmp_path / "copy"), scene_views.image_cues
    shutil.rmtree(tmp_path / "sites")
    monkeypatch.setattr(scene_views, "image_cues", lambda *arguments: np.nextafter(cues(*arguments), 99))
    assert engine("train", sites, run_dir, small_files, "train.max_steps=2").train().step == 2

    field_scene(sites / "another", points=300)
    after = Engine(None, "eval", run_dir=run_dir).eval()["val"]
    assert (after["num_samples"], after["scored_points"]) == (before["num_samples"], before["scored_points"])

    shutil.rmtree(sites / "another")
    np.save(sites / "field/scores/p0.npy", np.load(sites / "field/scores/p1.npy"))
    with pytest.raises(UserError, match="fingerprint"):
        engine("train", sites, run_dir, small_files, "train.max_steps=3").train()


def test_scenes_are_seen_as_the_training_files_were_unless_told_otherwise(tmp_path):
    xyz, _ = field_scene(tmp_path / "field")
    prepare_scenes(tmp_path / "field", tmp_path / "batches", PrepareOptions(points_per_file=100, depth_tolerance=3))
    engine("train", tmp_path / "batches", tmp_path / "run", "train.max_steps=1").train()
    las.write_points(tmp_path / "field/cloud.las", np.vstack([xyz, xyz - [0, 0, 2]]), {})  # and a layer 2 m below
    coverage = [
        Engine(None, "infer", run_dir=tmp_path / "run", overrides=["task.prepare.align=false", *typed]).infer(
            tmp_path / "field"
        )[0]["coverage"]
        for typed in ([], ["task.prepare.depth_tolerance=0.5"])
    ]
    assert coverage[0] > 0.99 and coverage[1] < 0.7


def test_the_demo_refuses_a_folder_of_the_users(tmp_path):
    (tmp_path / "demo").mkdir()
    (tmp_path / "demo/notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"notes\.txt"):
        Engine("fusion/smoke", run_dir=tmp_path).train()
    assert (tmp_path / "demo/notes.txt").read_text() == "mine"
