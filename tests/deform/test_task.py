import hashlib
import os
import shutil
from functools import partial
from itertools import pairwise

import nibabel
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

import engines
from engines import Engine, UserError, load_config
from engines.runtime.storage import read_json_lines
from funcs.deform import captions
from funcs.deform.objectives import Objectives
from funcs.deform.settings import TextSettings
from tests.deform.scenes import load, oblique_affine, save, texture, warped_by_simpleitk
from tests.support.processes import run

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def train(run_dir, *overrides):
    Engine(load_config("deform/smoke", ["eval.max_samples=1", *overrides]), "train", run_dir=run_dir).train()
    return run_dir


def infer(run_dir, input_dir, output_dir, *overrides):
    options = {"run_dir": run_dir, "input_dir": input_dir, "output_dir": output_dir, "overrides": overrides}
    return Engine(None, "infer", **options).infer()


def logged_objectives(run_dir):
    rows = read_json_lines(run_dir / "metrics.jsonl")
    return [{key.split("/")[1] for key in row if key.startswith("grad_norm/")} for row in rows]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("deform"), "log.every_steps=1", "train.max_steps=3")


def test_each_objective_keeps_its_cadence(trained):
    always = {"diffusion", "registration"}
    assert logged_objectives(trained)[:3] == [always | {"contrastive"}, always, always | {"contrastive"}]


def test_three_dimensions_without_text_or_labels_on_grids_that_differ(tmp_path):
    for index in range(4):
        shape = (12 + index, 15, 17 - index)
        save(
            tmp_path / f"data/imagesTr/{index}.nii", texture(index, shape), oblique_affine(index, 3, shape, index == 1)
        )
    settings = [
        f"task.root={tmp_path / 'data'}",
        "task.text.file=null",
        "task.grid.shape=[9,8,10]",
        "train.max_steps=1",
    ]
    run_dir = train(tmp_path / "run", *settings, "task.align=centre_of_mass")
    assert logged_objectives(run_dir) == [{"diffusion", "registration"}]

    folder = shutil.move(tmp_path / "data/imagesTr", tmp_path / "inputs")
    (folder / "pairs.csv").write_text("fixed,moving\n0.nii,1.nii\n0.nii,missing.nii\n")
    good, bad = infer(
        run_dir,
        folder,
        tmp_path / "out",
        "task.inference.output.jacobian=true",
        "task.inference.output.outside_value=0",
    )
    assert (good["input"], good["fixed"], bad["fixed"]) == ("1.nii", "0.nii", "0.nii")
    assert "missing.nii is not a file" in bad["error"]
    files = {kind: tmp_path / "out" / name for kind, name in good["outputs"].items()}
    assert files.keys() == {"warped", "field", "affine", "jacobian", "picture"}
    theirs = warped_by_simpleitk(folder / "1.nii", folder / "0.nii", files["field"])
    np.testing.assert_allclose(load(files["warped"]), theirs, atol=2e-3)
    np.testing.assert_allclose(nibabel.load(files["warped"]).affine, nibabel.load(folder / "0.nii").affine)
    assert good["movement"] > 0.005


def test_registration_writes_labels_and_points_that_match_its_scores(trained, tmp_path):
    samples = trained / "samples"
    line = infer(trained, samples, tmp_path, "task.inference.refine.steps=30", "task.inference.output.inverse=true")[0]
    fixed, warped = load(samples / "labels/sample_0.nii.gz"), load(tmp_path / line["outputs"]["labels"])
    dice = [2 * ((fixed == k) & (warped == k)).sum() / ((fixed == k).sum() + (warped == k).sum()) for k in range(1, 5)]
    assert line["dice"] == pytest.approx(np.mean(dice))
    assert line["dice"] > line["unregistered_dice"] + 0.1
    carried, wanted = tmp_path / line["outputs"]["points"], samples / "landmarks/sample_0.csv"
    points = np.loadtxt(carried, delimiter=",") - np.loadtxt(wanted, delimiter=",")
    assert 4 * np.linalg.norm(points, axis=1).mean() < line["unregistered_landmark_error"]
    assert line["inversion_error"] < 0.01

    overrides = [f"task.eval_pairs={samples / 'pairs.csv'}", "task.inference.refine.steps=30", "eval.max_samples=1"]
    scores = Engine(None, "eval", run_dir=trained, output_dir=tmp_path / "eval", overrides=overrides).eval()["pairs"]
    keys = ("dice", "hd95", "sdlogj", "quality")  # the line is from a batch of three, which rounds differently
    assert [scores[key] for key in keys] == pytest.approx([line[key] for key in keys], rel=2e-3)


def test_refinement_alone_needs_no_checkpoint(trained, tmp_path):
    config = load_config("deform/smoke", ["task.inference.network_steps=0", "task.inference.output.field=learn2reg"])
    line = Engine(config, "infer", run_dir=tmp_path, input_dir=trained / "samples").infer()[0]
    assert line["unregistered_dice"] < line["affine_dice"] == line["network_dice"] != line["dice"]
    assert line["outputs"]["field"] == "images/disp_0000_0000_0001_0000.nii.gz"


def test_variants_differ_keep_labels_in_step_and_follow_the_strength(trained, tmp_path):
    source = trained / "samples/images/sample_0.nii.gz"
    labels = load(trained / "samples/labels/sample_0.nii.gz").astype(np.int32) * 100_000
    for name, array in (("a", load(source)), ("a_labels", labels)):
        save(tmp_path / f"in/{name}.nii", array)
    overrides = [
        "task.inference.action=augment",
        "task.inference.variants.fields=true",
        "task.inference.variants.batch_size=2",
        "task.inference.variants.steps=4",
        "task.inference.output.outside_value=0",
    ]
    (strong,) = infer(trained, tmp_path / "in", tmp_path / "out", *overrides, "task.inference.variants.count=3")
    (weak,) = infer(trained, tmp_path / "in", tmp_path / "weak", *overrides, "task.inference.variants.strength=10")
    assert len({variant["movement"] for variant in strong["variants"]}) == 3
    assert strong["movement"] > 2 * weak["movement"]
    files = {kind: tmp_path / "out" / name for kind, name in strong["outputs"].items()}
    for kind, name, nearest in (("variant_002", "a.nii", False), ("labels_002", "a_labels.nii", True)):
        theirs = warped_by_simpleitk(tmp_path / "in" / name, tmp_path / "in/a.nii", files["field_002"], nearest)
        np.testing.assert_allclose(load(files[kind]), theirs, atol=1e-4)


def test_a_prompt_reaches_the_network(trained, tmp_path):
    def movement(*overrides):
        predictor = engines.load(trained, ["task.inference.refine.steps=0", *overrides])
        return predictor.predict(trained / "samples")[0]["movement"]

    np.savez(tmp_path / "right.npz", 5 * np.ones(6))
    np.savez(tmp_path / "wide.npz", np.ones(7))
    assert movement(f"task.text.prompt={tmp_path / 'right.npz'}") != movement()
    with pytest.raises(UserError, match="7 numbers, but this model was trained on 6"):
        movement(f"task.text.prompt={tmp_path / 'wide.npz'}")


def test_captions_are_embedded_once_and_like_ones_lie_together(tmp_path, monkeypatch):
    try:  # the Hub's own client decides, so that no fault of ours can turn into a skip
        hf_hub_download(ENCODER, "config.json")
    except LocalEntryNotFoundError:
        pytest.skip("needs the Hugging Face Hub")
    rows = ["a,A thick heart wall.", "b,The wall of the heart is thickened on both of its sides.", "c,A broken femur."]
    (tmp_path / "captions.csv").write_text("\n".join(["image,caption", *rows]))
    embed = partial(captions.case_vectors, TextSettings("captions.csv", ENCODER), tmp_path, "abcd", tmp_path / "cache")
    vectors = embed()
    assert vectors["a"] @ vectors["b"] > 0.6 > 0.3 > vectors["a"] @ vectors["c"]
    np.testing.assert_allclose(captions.prompt_vector("A thick heart wall.", ENCODER), vectors["a"], atol=1e-5)
    monkeypatch.delattr(captions, "embed_captions")
    np.testing.assert_equal(embed(), vectors)


@pytest.mark.parametrize(
    "override",
    [
        "task.grid.shape=[64]",
        "task.network.widths=[8,10]",
        "task.inference.refine.window=4",
        "task.inference.stages=[deformable,rigid]",
        "task.inference.variants.strength=80",
        "task.intensity_range=[5,1]",
        "task.diffusion.control_grid=20",
        "task.registration.conditions={blur:1}",
        "task.text.file=captions.csv",
    ],
)
def test_bad_settings_name_their_key(override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        load_config("deform/smoke", [override.replace(":", ": ")])


def watch_objectives(folder):
    """On each rank: log the weights that every objective starts from. Rank 1 meets one NaN in each objective."""
    rank = os.environ["RANK"]

    def watched(name, loss, poisoned_step):
        def run_loss(self, network, batch, step):
            weights = torch.nn.utils.parameters_to_vector(network.parameters()).detach()
            assert weights.isfinite().all()
            with (folder / rank).open("a") as log:
                print(step.number, name, hashlib.sha256(weights.numpy()).hexdigest(), file=log)
            if rank == "1" and step.number == poisoned_step:
                batch = {key: value * torch.nan if value.ndim == 4 else value for key, value in batch.items()}
            return loss(self, network, batch, step)

        return run_loss

    for poisoned_step, name in enumerate(("diffusion", "contrastive", "registration"), start=1):
        setattr(Objectives, name, watched(name, getattr(Objectives, name), poisoned_step))


def test_two_replicas_stay_equal_and_skip_one_ranks_nan_together(tmp_path):
    command = "--mode", "train", "--config", "deform/smoke", "--run_dir", tmp_path / "run", "train.max_steps=5"
    run(
        *command,
        "task.registration.batch_share=1",
        "schedule.warmup_steps=0",
        ranks=2,
        before=partial(watch_objectives, tmp_path),
    )
    first, second = ([line.split() for line in (tmp_path / rank).read_text().splitlines()] for rank in "01")
    assert first == second
    assert len(first) == 13
    unchanged = [entry[:2] for entry, following in pairwise(first) if entry[2] == following[2]]
    assert unchanged == [["1", "diffusion"], ["2", "contrastive"], ["3", "registration"]]


def test_hippocampus_test_pairs_start_from_the_known_overlap(shared_data, tmp_path):
    overrides = [f"task.root={shared_data / 'hippocampus'}", "task.inference.stages=[]"]
    config = load_config("deform/small", [*overrides, "eval.sets=[test]", "train.num_workers=0"])
    scores = Engine(config, "eval", run_dir=tmp_path).eval()["test"]
    assert (scores["num_samples"], scores["unregistered_dice"]) == (10, pytest.approx(0.621, abs=0.001))


def test_the_split_holds_a_replaced_scan_is_noticed_and_trained_pairs_are_not_scored(tmp_path):
    for index in range(6):
        save(tmp_path / f"data/imagesTr/{index}.nii", texture(index, (16, 16)))
    settings = [f"task.root={tmp_path / 'data'}", "task.text.file=null", "train.max_steps=1", "eval.sets=[]"]
    train(tmp_path / "run", *settings)
    scored = Engine(None, "eval", run_dir=tmp_path / "run", overrides=["eval.sets=[val]"]).eval
    before = scored()["val"]["pairs"]["rows"][0][:2]
    added = [save(tmp_path / f"data/imagesTr/new_{index}.nii", texture(20 + index, (16, 16))) for index in range(9)]
    again = Engine(None, "eval", run_dir=tmp_path / "run", output_dir=tmp_path / "again", overrides=["eval.sets=[val]"])
    assert [row[:2] for row in again.eval()["val"]["pairs"]["rows"]] == [before]
    for path in added:
        path.unlink()
    for index in range(6):
        save(tmp_path / f"data/imagesTr/{index}.nii", texture(9 + index, (16, 16)))
    with pytest.raises(UserError, match="data 'singles'"):
        train(tmp_path / "run", *settings)
    (tmp_path / "data/splits.json").write_text('{"val": ["3"], "val_pairs": [["0", "3"], ["0", "1"]]}')
    with pytest.raises(UserError, match="0 and 1 in val_pairs"):
        train(tmp_path / "other", *settings[:-1])


def test_a_file_moved_to_another_column_redoes_the_pair(tmp_path):
    for name, values in (("a", texture(0, (16, 16))), ("b", texture(1, (16, 16))), ("c", np.ones((16, 16), "u1"))):
        save(tmp_path / f"in/{name}.nii", values)
    for column, has_labels in (("fixed_mask", False), ("moving_labels", True)):
        (tmp_path / "in/pairs.csv").write_text(f"fixed,moving,{column}\na.nii,b.nii,c.nii\n")
        options = {"output_dir": tmp_path / "out", "overrides": ["task.inference.stages=[rigid]"]}
        (line,) = Engine("deform/pair", "infer", **options).infer(tmp_path / "in")
        assert ("labels" in line["outputs"]) == has_labels
