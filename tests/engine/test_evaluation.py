"""Promise 3: every sample counts once, on any process count."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from engines import Engine, EvalSet, UserError
from engines.saving.scoreboard import read_results
from tests.support import toy
from tests.support.processes import last_checkpoint, run


def expected(weights_file):
    model = toy.Network(toy.ToySettings()).eval()
    model.load_state_dict(load_file(weights_file))
    batch = toy.collate([toy.Points(101, False, offset=10**9)[index] for index in range(101)])
    logits, labelled = model(batch["points"]), batch["labels"] != toy.IGNORED
    accuracy = (logits.argmax(dim=1) == batch["labels"])[labelled].double().mean()
    loss = F.cross_entropy(logits, batch["labels"])
    return {"accuracy": pytest.approx(accuracy.item()), "loss": pytest.approx(loss.item(), rel=1e-5)}


@pytest.mark.parametrize(("ranks", "extra"), [(1, ()), (2, ()), (3, ()), (2, ("eval.distributed=false",))])
def test_101_samples_score_the_same_on_any_process_count(reference, tmp_path, ranks, extra):
    arguments = ("--checkpoint", "latest", "--output_dir", tmp_path, "eval.batch_size=4", *extra)
    run(*toy.use("eval", reference(), *arguments), ranks=ranks)
    results = read_results(tmp_path)
    truth = expected(last_checkpoint(reference()) / "model.safetensors")
    assert results["val"] == {"num_samples": 101, "seen": list(range(101)), **truth}
    assert results["single"]["seen"] == [0]  # other ranks had nothing to score
    assert len(list((tmp_path / "val").glob("batch_*"))) == 26


def test_averaged_weights_are_scored_in_training_and_after(reference, tmp_path):
    run_dir = reference("train.ema_decay=0.9")
    truth = expected(last_checkpoint(run_dir) / "ema.safetensors")
    assert truth["loss"] != expected(last_checkpoint(run_dir) / "model.safetensors")["loss"].expected
    after = Engine(toy.CONFIG, "eval", run_dir=run_dir, checkpoint="latest", output_dir=tmp_path).eval()
    for results in (after, read_results(run_dir / "eval_history/epoch_3_step_12")):
        assert results["val"]["loss"] == truth["loss"]


def test_sample_limit_spreads_over_the_set_and_leaves_no_stale_file(reference, tmp_path, command):
    command(*toy.use("eval", reference(), "--output_dir", tmp_path))
    command(*toy.use("eval", reference(), "--output_dir", tmp_path, "eval.max_samples=4", "eval.sets=[val]"))
    assert json.loads((tmp_path / "val/metrics.json").read_text())["seen"] == [0, 25, 50, 75]
    assert sorted(path.name for path in (tmp_path / "val").iterdir()) == ["batch_0.txt", "metrics.json"]


def test_a_users_folder_is_never_replaced(reference, tmp_path, command):
    (tmp_path / "val").mkdir()
    (tmp_path / "val/photo.jpg").touch()
    assert "another --output_dir" in command(*toy.use("eval", reference(), "--output_dir", tmp_path), code=2)
    assert (tmp_path / "val/photo.jpg").exists()


def test_training_overrides_outlive_the_config_they_changed(reference, tmp_path, command):
    shutil.copytree(reference("task.width=5"), tmp_path / "run")
    command(*toy.use("eval", tmp_path / "run"))
    wider = toy.use("eval", tmp_path / "run", "task.width=6")
    assert "task.width: 5 -> 6" in command(*wider, code=2) and "do not fit" in command(
        *wider, "--accept_changes", code=2
    )


def test_routing_by_name_kind_and_decorator(tmp_path):
    class Extended(toy.ToyTask):
        def eval_sets(self):
            test = EvalSet(toy.Points(7, False), toy.collate, "points", in_training=False)
            return {**super().eval_sets(), "test": test}

    @Extended.eval_func("single")
    def count_points(model, batch):
        return {"points": len(batch["points"])}

    engine = Engine(toy.CONFIG, task=Extended(), overrides=["train.max_steps=1"], run_dir=tmp_path)
    assert set(engine.train().metrics) == {"val/accuracy", "val/loss", "single/points"}
    results = engine.eval()
    assert results["single"] == {"num_samples": 1, "points": 2} and results["test"]["seen"] == list(range(7))
    assert set(engine.eval_func_maps) == {"points", "single"} and set(toy.ToyTask.eval_func_maps) == {"points"}


def test_an_unreadable_sample_is_named(reference, tmp_path, monkeypatch):
    read = toy.Points.__getitem__
    monkeypatch.setattr(toy.Points, "__getitem__", lambda self, index: read(self, index) if index != 40 else 1 / 0)
    with pytest.raises(UserError, match="cloud_40 of the evaluation set 'val'"):
        Engine(toy.CONFIG, "eval", run_dir=reference(), output_dir=tmp_path).eval()
    assert not (tmp_path / "val").exists()


def test_totals_of_a_long_set_do_not_lose_precision():
    from engines.evaluate import totals

    merged = {}
    for number in range(3):
        merged = totals.merge(
            merged, totals.from_batch({"count": torch.tensor(2**31 - 1, dtype=torch.int32)}, number, [number])
        )
    assert totals.finished(merged) == {"count": 3 * (2**31 - 1)}
