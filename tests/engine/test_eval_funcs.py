"""Eval funcs as people write them give the right score and the right best checkpoint, or are refused."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset, TensorDataset, default_collate

from engines import Engine, EvalFunc, EvalSet, Stream, Task, UserError
from engines.config import usual_mode
from engines.errors import RunFailed
from engines.evaluate.batches import Request, SetReader
from engines.runtime.storage import read_json_lines
from tests.support.processes import run

INPUTS = torch.randn(43, 4, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS.sum(dim=1, keepdim=True) + torch.arange(43)[:, None] / 10


class Regression(Task):
    def build_model(self):
        return nn.Linear(4, 1)

    def streams(self):
        return {"train": Stream(TensorDataset(INPUTS, TARGETS))}

    def loss(self, model, batch, step):
        return F.mse_loss(model(batch[0]), batch[1])

    def eval_sets(self):
        return {"val": EvalSet(TensorDataset(INPUTS, TARGETS))}


def engine_for(func, run_dir, *overrides):
    task = type("Scored", (Regression,), {"eval_func_maps": {"val": func}})()
    return Engine(task=task, overrides=["log.trackers=[]", "train.batch_size=8", *overrides], run_dir=run_dir)


def squares(model, batch, reduction="sum", noise=0.0):
    targets = batch[1] + noise * torch.randn_like(batch[1]) if noise else batch[1]
    return {"mse": F.mse_loss(model(batch[0]), targets, reduction=reduction)}


class DividedMean(EvalFunc):
    def score(self, model, batch, indices):
        return {"total": squares(model, batch, "mean")["mse"]}

    def summarise(self, totals, num_samples):
        return {"mse": totals["total"] / num_samples}


class MeanOfBatches(DividedMean):
    def score(self, model, batch, indices):
        return {**super().score(model, batch, indices), "batches": 1}

    def summarise(self, totals, num_samples):
        return {"mse": totals["total"] / totals["batches"]}


class BatchMean(Regression):
    eval_func_maps = {"val": partial(squares, reduction="mean")}


MEANS = {
    "mean": partial(squares, reduction="mean"),
    "noisy mean": partial(squares, reduction="mean", noise=1.0),
    "float": lambda model, batch: {"mse": squares(model, batch, "mean")["mse"].item()},
    "root": lambda model, batch: {"rmse": squares(model, batch, "mean")["mse"].sqrt()},
    "per feature": lambda model, batch: {"size": batch[0].abs().mean(dim=0)},
    "zero at first": lambda model, batch: {"share": (batch[1] == TARGETS[22]).float().mean()},
    "own summary": DividedMean,
}


@pytest.mark.parametrize("name", MEANS)
def test_a_batch_mean_is_refused(tmp_path, name):
    with pytest.raises(UserError, match="as a mean over the batch"):
        engine_for(MEANS[name], tmp_path).train()
    assert not list(tmp_path.glob("eval_history/epoch*"))
    assert bool(list(tmp_path.glob("ckpts/*"))) == (name in ("zero at first", "own summary"))  # or before training


def test_every_rank_refuses_it(tmp_path):
    (tmp_path / "c.yaml").write_text(f"task_class: {__name__}.BatchMean\nlog: {{trackers: []}}")
    job = run("--mode", "train", "--config", tmp_path / "c.yaml", "--run_dir", tmp_path / "run", ranks=2, code=2)
    assert job.output.count("'mse' as a mean over the batch") == 1


@pytest.mark.parametrize(
    ("func", "size"),
    [
        (squares, 8),
        (lambda model, batch: {"mse": squares(model, batch, "mean")["mse"] * len(batch[0])}, 3),
        (MEANS["mean"], 1),
        (MeanOfBatches, 43),
    ],
)
def test_sums_give_the_whole_sets_mean(tmp_path, func, size):
    engine = engine_for(func, tmp_path, f"eval.batch_size={size}")
    assert engine.train().metrics["val/mse"] == pytest.approx(F.mse_loss(engine.model(INPUTS), TARGETS).item())


@pytest.mark.parametrize("size", [2, 3, 16])
def test_noisy_sums_are_never_taken_for_means(tmp_path, size):
    def noisy(model, batch):
        draws = torch.randn(len(batch[0]))
        return {
            "heavy tail": draws.pow(4).sum(),
            "hits": (draws > -0.5).float().sum(),
            "steps": torch.randint(9, draws.shape).sum() / 9,
        }

    for seed in range(3):
        scores = engine_for(noisy, tmp_path / str(seed), f"eval.batch_size={size}", f"seed={seed}").train().metrics
        assert 0.4 < scores["val/hits"] < 0.95  # P(z > -0.5) = 0.69


def test_a_mean_with_noise_that_cannot_be_held_still_is_scored_sample_by_sample(tmp_path):
    def noisy(model, batch):
        return {"size": (batch[1] + torch.from_numpy(np.random.normal(0, 1e-4, batch[1].shape))).mean()}

    assert engine_for(noisy, tmp_path).train().metrics["val/size"] == pytest.approx(TARGETS.mean().item(), abs=1e-3)


def test_the_lowest_error_is_the_best(tmp_path):
    engine = engine_for(squares, tmp_path, "train.epochs=4", "checkpoint.best_metric=mse", "checkpoint.keep=1")
    engine.train()
    scores = [line["val/mse"] for line in read_json_lines(tmp_path / "metrics.jsonl") if "val/mse" in line]
    assert engine.eval()["val"]["mse"] == min(scores) < max(scores)


@pytest.mark.parametrize(
    ("names", "mode"),
    [
        ("mse val/loss RMSE dice_loss top1_error valLoss hd95 pa_mpjpe perplexity", "min"),
        ("accuracy val/miou mAP top5 f1 psnr loss_set/dice", "max"),
        ("quality neg_mse l1_accuracy loss_dice", None),
    ],
)
def test_the_mode_that_a_name_suggests(names, mode):
    assert {usual_mode(name) for name in names.split()} == {mode}


def test_a_func_registered_later_reaches_subclasses_that_exist():
    base = type("Base", (Task,), {})
    child = type("Child", (base,), {"eval_func_maps": {"own": min}})
    grandchild = type("Grandchild", (child,), {})
    base.eval_func("late")(max), base.eval_func("own")(max), grandchild.eval_func("last")(sum)
    assert grandchild.eval_func_maps == {"late": max, "own": min, "last": sum}
    assert base.eval_func_maps == {"late": max, "own": max} and not Task.eval_func_maps


def test_tensors_are_read_in_one_call_with_the_same_batches_and_draws(monkeypatch):
    def masking(samples):
        return [F.dropout(column) for column in default_collate(samples)]

    subset, request = Subset(TensorDataset(INPUTS, TARGETS), range(40, 0, -3)), Request(0, [0, 5, 6], True)
    for collate in (masking, default_collate):
        singly = SetReader("val", EvalSet([subset[index] for index in range(len(subset))], collate), 0)(request)
        if collate is default_collate:
            monkeypatch.delattr(TensorDataset, "__getitem__")
        torch.testing.assert_close(SetReader("val", EvalSet(subset, collate), 0)(request).batch, singly.batch)


def test_running_out_of_memory_in_a_read_is_not_blamed_on_the_sample(tmp_path):
    engine = engine_for(squares, tmp_path)
    engine.train()
    greedy = type("Greedy", (list,), {"__getitem__": lambda self, index: bytearray(2**60)})
    engine.task.eval_sets = lambda: {"val": EvalSet(greedy(range(3)))}
    with pytest.raises(RunFailed, match="Ran out of memory while reading"):
        engine.eval()


def test_running_out_of_memory_in_a_forward_names_the_key(tmp_path):
    with pytest.raises(RunFailed, match=r"Lower eval\.batch_size"):
        engine_for(lambda model, batch: torch.empty(2**60, dtype=torch.uint8), tmp_path).train()
