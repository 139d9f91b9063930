"""Hooks, logged values and schedulers, and the habits that are refused or warned of."""

import os
import signal
from functools import partial

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from transformers import get_cosine_schedule_with_warmup

from engines import Engine, EvalFunc, Logged, Objective, Stream, Summed, UserError, errors
from engines.runtime.storage import read_json_lines
from engines.saving import checkpoints
from tests.support import habits
from tests.support.habits import CONFIG, Net, error, table
from tests.support.processes import Job, die_in_step, run, saved_steps


def task_with(base=habits.Habit, **members):
    return type("Custom", (base,), members)()


@pytest.fixture
def train(tmp_path):
    errors._log_once.cache_clear()

    def call(task, *overrides):
        result = Engine(CONFIG, task=task, run_dir=tmp_path, overrides=["log.every_steps=1", *overrides]).train()
        return result, read_json_lines(tmp_path / "metrics.jsonl")

    return call


def test_a_logged_value_is_the_global_batchs_mean_and_no_part_of_the_loss(train):
    def loss(self, model, batch, step):
        positive = batch[1][batch[1] > 0]
        values = {"target": Logged(batch[1].mean()), "positive": Logged(Summed(positive.sum(), per="positive"))}
        return {"error": error(model, batch), **values}

    task = task_with(loss=loss, counts=lambda self, batch: {"positive": (batch[1] > 0).sum()})
    _, lines = train(task, "train.batch_size=21", "train.micro_batch_size=4", "train.max_steps=1")
    targets = table(21, seed=0).tensors[1]
    assert lines[0]["logged/target"] == pytest.approx(targets.mean().item(), abs=1e-6)
    assert lines[0]["logged/positive"] == pytest.approx(targets[targets > 0].mean().item())
    assert lines[0]["loss"] == lines[0]["loss/error"]


def test_a_term_with_no_gradient_is_pointed_out(train, caplog):
    train(task_with(loss=lambda self, model, batch, step: {"error": error(model, batch), "accuracy": torch.ones(())}))
    assert caplog.text.count("'accuracy' has no gradient") == 1 and "'error'" not in caplog.text


def test_every_groups_rate_is_logged_as_the_step_used_it(train):
    _, lines = train(habits.SchedulerByEpochOnOneOptimizer())
    assert [line["lr/head/0"] for line in lines] == [0.01 / 2 ** (step // 3) for step in range(12)]
    assert {line["lr/backbone/0"] for line in lines} == {0.1}


def test_a_scheduler_follows_the_new_length_of_a_run_that_grows(train):
    def cosine(self, run):
        return [lr_scheduler.CosineAnnealingLR(run.optimizers["main"], run.total_steps)]

    train(task_with(schedulers=cosine), "train.max_steps=4")
    _, lines = train(task_with(schedulers=cosine))
    expected = 0.05 * (1 + torch.cos(torch.pi * torch.arange(4, 12, dtype=torch.float64) / 12))
    assert [line["lr"] for line in lines[4:]] == pytest.approx(expected.tolist())


def test_under_a_warm_up_an_added_group_brings_its_peak_and_a_written_rate_holds(train, caplog):
    def before_step(self, model, run):
        habits.AddParamGroup.before_step(self, model, run)
        if run.step == 1:
            run.optimizers["main"].param_groups[0]["lr"] = 0.02

    _, lines = train(task_with(habits.AddParamGroup, before_step=before_step), "schedule.warmup_steps=10")
    assert [line["lr"] for line in lines] == [0, *[0.02] * 11] and "no longer applies" in caplog.text
    assert [line["lr/main/1"] for line in lines[3:]] == pytest.approx([0.003 * min(step, 10) for step in range(3, 12)])


def test_a_run_that_grows_keeps_a_rate_written_over_its_scheduler(train):
    def make():
        return task_with(
            habits.SettingsWrittenByHand,
            schedulers=lambda self, run: [lr_scheduler.ExponentialLR(run.optimizers["main"], 0.9)],
        )

    train(make(), "train.max_steps=3")
    assert train(make(), "train.max_steps=4")[1][-1]["lr"] == pytest.approx(0.1 * 0.9**3 / 2)


def test_the_average_keeps_pruning_masks_whole(train):
    averaged = load_file(
        train(habits.PruneAfterEachEvaluation(), "train.ema_decay=0.9")[0].checkpoint / "ema.safetensors"
    )
    assert sorted(averaged["backbone.weight_mask"].flatten().tolist()) == [0] * 12 + [1] * 20


class DividesByZeroAfterAnEvaluation(habits.Plateau):
    divisor = 1.0

    def after_evaluation(self, model, run, scores):
        self.divisor = float(run.step < 6)

    def loss(self, model, batch, step):
        return error(model, batch) / self.divisor


def test_replay_repeats_what_followed_an_evaluation(tmp_path, command):
    named = ("--run_dir", tmp_path, "--config", CONFIG, f"task_class={__name__}.DividesByZeroAfterAnEvaluation")
    command("--mode", "train", *named, "train.max_steps=7")
    assert "returned the first infinity" in command("replay", *named, "--step", 7, code=1)


SCHEDULERS = {
    "step": partial(lr_scheduler.StepLR, step_size=2),
    "multiplicative": partial(lr_scheduler.MultiplicativeLR, lr_lambda=lambda _: 0.9),
    "polynomial": lr_scheduler.PolynomialLR,
    "restarts": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
    "cyclic": partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=2, mode="triangular2"),
    "chained": lambda opt: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(opt), lr_scheduler.ConstantLR(opt)]),
    "swa": partial(torch.optim.swa_utils.SWALR, swa_lr=0.01, anneal_epochs=4),
    "transformers": partial(get_cosine_schedule_with_warmup, num_warmup_steps=2, num_training_steps=5),
}


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_scheduler_resumed_after_every_step_gives_its_own_rates(train, make):
    optimizer, expected = habits.sgd(Net().parameters()), []
    scheduler = make(optimizer)
    for _ in range(5):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
        task = task_with(schedulers=lambda self, run: [make(run.optimizers["main"])])
        _, lines = train(task, "train.max_steps=5", "train.max_minutes=0")
    assert [line["lr"] for line in lines] == expected


class StopsOnOneRank(habits.Plateau):
    def after_step(self, model, run):
        if run.step == 5 and os.environ.get("RANK") == "1":
            run.stop("good enough")


def test_a_stop_on_one_rank_saves_evaluates_and_holds_until_the_run_is_extended(tmp_path):
    arguments = ("--mode", "train", "--config", CONFIG, "--run_dir", tmp_path, f"task_class={__name__}.StopsOnOneRank")
    assert "stopped by the task at step 5: good enough" in run(*arguments, ranks=2).output
    assert saved_steps(tmp_path)[-1] == 5 and "val/mse" in read_json_lines(tmp_path / "metrics.jsonl")[-1]
    assert "nothing to train" in run(*arguments).output
    run(*arguments, "train.max_steps=13")
    assert saved_steps(tmp_path)[-1] == 13


def test_a_stop_after_an_evaluation_holds_on_the_next_launch(train):
    def stop(self, model, run, scores):
        if run.epoch == 2 and scores["val/mse"] > 0:
            run.stop("two epochs")

    assert [train(task_with(habits.Plateau, after_evaluation=stop))[0].step for _ in range(2)] == [6, 6]


def test_after_save_sees_each_checkpoint_whole(train):
    seen = []
    train(task_with(after_save=lambda self, folder: seen.append(checkpoints.verify(folder))), "checkpoint.keep=1")
    assert [checkpoint.manifest["step"] for checkpoint in seen] == [3, 6, 9, 12]


class Noisy(habits.Habit):
    @torch.no_grad()
    def after_step(self, model, run):
        model.head.bias += torch.randn(1)


def test_a_hooks_draws_are_the_same_on_every_rank_and_launch(tmp_path):
    def arguments(name):
        return "--mode", "train", "--config", CONFIG, "--run_dir", tmp_path / name, f"task_class={__name__}.Noisy"

    run(*arguments("whole"))
    assert -signal.SIGKILL in Job(*arguments("cut"), ranks=2, before=partial(die_in_step, 8)).wait().codes
    run(*arguments("cut"), ranks=2)
    whole, cut = (load_file(tmp_path / name / "ckpts/epoch_3_step_12/model.safetensors") for name in ("whole", "cut"))
    torch.testing.assert_close(cut, whole, rtol=0, atol=1e-5)


def hidden_scheduler(self, model):
    optimizer = habits.sgd(model.parameters())
    self.scheduler = lr_scheduler.ReduceLROnPlateau(optimizer)
    return {"main": optimizer}


def two_streams(self):
    return {"a": Stream(table(21, seed=0)), "b": Stream(table(21, seed=1))}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"loss": lambda self, model, batch, step: error(model, batch).detach()}, "does not require grad"),
        ({"streams": lambda self: {"train": Stream(DataLoader(table(21, seed=0)))}}, "are the global ones"),
        (
            {"before_step": lambda self, model, run: run.optimizers.update(main=habits.sgd(model.parameters()))},
            "replaced",
        ),
        (
            {"after_step": lambda self, model, run: run.optimizers["main"].param_groups[0]["params"].pop()},
            "lost parameters",
        ),
        ({"schedulers": habits.Plateau.schedulers, "scheduler": habits.Plateau.scheduler}, "there is none"),
        ({"optimizers": hidden_scheduler}, r"Return it from the task's schedulers\(run\)"),
        ({"optimizers": lambda self, model: habits.sgd(model.parameters())}, "dict of optimizers"),
        ({"schedulers": lambda self, run: [lr_scheduler.ReduceLROnPlateau(run.optimizers["main"])]}, "needs a metric"),
        ({"network": lambda self: nn.Embedding(3, 2, sparse=True)}, "SparseAdam"),
        (
            {"network": lambda self: nn.ModuleList([nn.LazyLinear(1)]), "loss": lambda *_: torch.ones(())},
            "lazy '0.weight'",
        ),
        (
            {"streams": two_streams, "objectives": lambda self: [Objective("x", self.loss, stream=["a", "b"])]},
            "drop_last",
        ),
    ],
)
def test_refusals_come_before_any_checkpoint_and_say_what_to_write(train, tmp_path, members, message):
    with pytest.raises(UserError, match=message):
        train(task_with(**members), "optimizer.name=adam", "train.micro_batch_size=4")
    assert saved_steps(tmp_path) == []


def test_a_thawed_parameter_in_no_optimizer_is_refused(train):
    with pytest.raises(UserError, match="are in no optimizer"):
        train(task_with(habits.Thaw, optimizers=lambda self, model: {"main": habits.sgd(model.head.parameters())}))


def test_a_loss_that_moves_weights_under_accumulation_is_pointed_out(train, caplog):
    def loss(self, model, batch, step):
        model.head.bias.detach().mul_(0.9)
        return error(model, batch)

    train(task_with(loss=loss), "train.micro_batch_size=4")
    assert "changes the weights (head.bias)" in caplog.text


def test_weights_added_during_the_run_are_refused(train):
    with pytest.raises(UserError, match="gained 'head"):
        train(
            task_with(
                after_step=lambda self, model, run: run.step == 1 and prune.l1_unstructured(model.head, "weight", 2)
            )
        )


def test_the_average_of_bfloat16_weights_keeps_moving(train):
    def loss(self, model, batch, step):
        model.weight.data.fill_(1.0 if step.number < 150 else 1.0625)  # a step of 1/20 of this is lost in bfloat16
        return model.weight.sum() * 0

    task = task_with(network=lambda self: nn.Linear(1, 1, bias=False).bfloat16(), loss=loss)
    long = ("train.max_steps=300", "checkpoint.every_steps=300", "log.every_steps=300", "train.ema_decay=0.99")
    assert load_file(train(task, *long)[0].checkpoint / "ema.safetensors")["weight"].item() == pytest.approx(
        1.0625, abs=1e-3
    )


@pytest.mark.parametrize("part", [Net, lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))])
def test_the_parts_of_a_module_dict_are_compiled(train, monkeypatch, part):
    torch.compiler.reset()
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    task = task_with(
        network=lambda self: nn.ModuleDict({"net": part()}), loss=lambda self, m, batch, step: error(m.net, batch)
    )
    train(task, "train.compile=true", "train.max_steps=1")
    assert graphs


def test_the_result_has_the_best_and_patience_wants_a_least_gain(train):
    values = iter([5.0, 3.0, 2.95, 2.9, 1.0])
    members = {"score": lambda *_: {}, "summarise": lambda *_: {"mse": next(values)}}
    task = task_with(habits.FrozenBatchNorm, eval_func_maps={"val": type("Given", (EvalFunc,), members)})
    watching = "checkpoint.best_metric=mse", "eval.patience=2", "eval.min_improvement=0.5", "eval.every_steps=1"
    result, _ = train(task, *watching)
    assert (result.step, result.best_metrics) == (4, {"val/mse": 2.9})
    values = iter([7.0])
    result, _ = train(task, "eval.patience=3")
    assert (result.metrics, result.best_metrics) == ({"val/mse": 7.0}, {"val/mse": 2.9})
    assert result.best_checkpoint.name.endswith("step_4") and result.checkpoint.name.endswith("step_5")


def test_a_folder_from_save_state_starts_a_run_and_is_no_run_folder(tmp_path):
    accelerator, old = Accelerator(cpu=True), tmp_path / "old/ckpts/mine/epoch_3_step_40"
    model = accelerator.prepare(habits.Net())
    accelerator.save_state(old)
    with pytest.raises(UserError, match=f"train.init_from={old}"):
        Engine(CONFIG, run_dir=tmp_path / "old").train()
    (engine := Engine(CONFIG, run_dir=tmp_path / "new", overrides=[f"train.init_from={old}", "optimizer.lr=0"])).train()
    torch.testing.assert_close(engine.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_launchers_dynamo_backend_compiles_the_model_and_not_our_seeding(tmp_path, monkeypatch):
    def draws(name):
        seen = []
        task = task_with(loss=lambda self, model, batch, step: seen.append(np.random.rand()) or error(model, batch))
        (engine := Engine(CONFIG, task=task, run_dir=tmp_path / name, overrides=["train.max_steps=3"])).train()
        return seen, engine.config.train

    plain, _ = draws("plain")
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "EAGER")
    compiled, settings = draws("compiled")
    assert compiled == plain and settings.compile and settings.compile_options == {"backend": "eager"}
