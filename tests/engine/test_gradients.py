"""Promise 4, and what an update does, against plain PyTorch."""

import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from engines import Engine, Objective, UserError
from engines.runtime.storage import read_json_lines
from engines.train.step import Updater
from tests.support import toy
from tests.support.processes import assert_same_weights, last_weights, run

PLAIN = ("task.augment=false", "task.dropout=0", "schedule.name=constant", "schedule.warmup_steps=0", "eval.sets=[]",
         "optimizer.weight_decay=0")  # fmt: skip


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(3)
    network = toy.Network(toy.ToySettings(dropout=0))
    save_file(network.state_dict(), tmp_path / "start.safetensors")
    return network


def whole_set_loss(model):
    batch = toy.collate([toy.Points(23, False)[index] for index in range(23)])
    return F.cross_entropy(model(batch["points"]), batch["labels"])


def whole_set_run(tmp_path, *overrides):
    start = f"train.init_from={tmp_path / 'start.safetensors'}"
    return toy.train(tmp_path / "run", *PLAIN, "train.batch_size=23", start, *overrides)


@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 4), (2, 5), (3, 2), (3, 23)])
def test_accumulated_gradient_is_the_whole_batch_gradient(model, tmp_path, ranks, micro_batch):
    step = ("train.epochs=1", "optimizer.name=sgd", "optimizer.lr=1", "optimizer.momentum=0")
    run(*whole_set_run(tmp_path, *step, f"train.micro_batch_size={micro_batch}"), ranks=ranks)
    loss = whole_set_loss(model)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(last_weights(tmp_path / "run"), dict(model.state_dict()), rtol=0, atol=1e-6)
    assert read_json_lines(tmp_path / "run/metrics.jsonl")[0]["loss"] == pytest.approx(loss.item(), rel=1e-6)


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
def test_optimizers_clipping_groups_and_average_match_torch(model, tmp_path, command, name):
    groups = ("optimizer.lr_by_name={head: 0.05}", "optimizer.frozen=[body.0.bias]", "optimizer.weight_decay=0.1")
    more = ("optimizer.decay_norms_and_biases=false", "train.clip_norm=0.1", "train.ema_decay=0.2")
    command(*whole_set_run(tmp_path, f"optimizer.name={name}", *groups, *more))

    model.body[0].bias.requires_grad_(False)
    kind = {"sgd": partial(torch.optim.SGD, momentum=0.9, nesterov=True), "adam": torch.optim.Adam}
    optimizer = kind.get(name, torch.optim.AdamW)(
        [
            {"params": [model.body[0].weight], "lr": 0.02, "weight_decay": 0.1},
            {"params": [model.head.weight], "lr": 0.05, "weight_decay": 0.1},
            {"params": [model.head.bias], "lr": 0.05, "weight_decay": 0},
        ]
    )
    average = model.head.weight.detach().clone()
    for decay in (0.1, 2 / 11, 0.2, 0.2):
        optimizer.zero_grad()
        whole_set_loss(model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        average = decay * average + (1 - decay) * model.head.weight.detach()
    torch.testing.assert_close(last_weights(tmp_path / "run"), dict(model.state_dict()), rtol=0, atol=2e-5)
    torch.testing.assert_close(
        last_weights(tmp_path / "run", "ema.safetensors")["head.weight"], average, rtol=0, atol=2e-5
    )


def dump_replica_after_each_step(folder):
    take_step = Updater.step

    def step(self, number, loaded):
        updates = take_step(self, number, loaded)
        save_file(self._prepared.model.state_dict(), folder / f"{number}_{os.environ['RANK']}")
        return updates

    Updater.step = step


def test_replicas_stay_equal_through_three_objectives(tmp_path):
    overrides = ("task.three_objectives=true", "task.batch_norm=true", "train.micro_batch_size=5", "task.size=25")
    run(*toy.train(tmp_path / "run", *overrides), ranks=2, before=partial(dump_replica_after_each_step, tmp_path))
    for number in range(12):
        torch.testing.assert_close(
            load_file(tmp_path / f"{number}_0"), load_file(tmp_path / f"{number}_1"), rtol=0, atol=0
        )
    assert not torch.equal(load_file(tmp_path / "0_0")["side.weight"], load_file(tmp_path / "1_0")["side.weight"])
    log = read_json_lines(tmp_path / "run/metrics.jsonl")
    assert ["loss/echo/loss" in line for line in log] == [True, False] * 6


class Adversaries(toy.ToyTask):
    def optimizers(self, model):
        vars(self.config.optimizer)  # the toy's config sets some, which would be refused as idle
        return {"head": torch.optim.Adam(model.head.parameters()), "side": torch.optim.RMSprop(model.side.parameters())}

    def objectives(self):
        side = Objective("side", self.rebuild_loss, optimizer="side", every=2)
        return [Objective("head", self.loss, self.counts, optimizer="head"), side]


def test_one_optimizer_per_objective(model, tmp_path):
    overrides = [*PLAIN, f"train.init_from={tmp_path / 'start.safetensors'}"]
    for name, lengths in {"whole": [8], "resumed": [3, 8]}.items():
        for steps in lengths:
            Engine(
                toy.CONFIG,
                task=Adversaries(),
                overrides=[*overrides, f"train.max_steps={steps}"],
                run_dir=tmp_path / name,
            ).train()
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")
    moved = {
        name for name, value in last_weights(tmp_path / "whole").items() if not value.equal(model.state_dict()[name])
    }
    assert moved == {"head.weight", "head.bias", "side.weight", "side.bias"}


def test_a_summed_term_needs_its_count(tmp_path):
    class Uncounted(toy.ToyTask):
        def counts(self, batch):
            return {}

    with pytest.raises(UserError, match="summed per 'labelled'"):
        Engine(toy.CONFIG, task=Uncounted(), run_dir=tmp_path).train()


def test_activation_checkpointing_changes_nothing(reference, tmp_path, command):
    overrides = ("task.batch_norm=true", "train.micro_batch_size=5")
    command(*toy.train(tmp_path, *overrides, "train.activation_checkpointing=[body]"))
    assert_same_weights(tmp_path, reference(*overrides))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_close_but_not_equal(reference, precision):
    overrides = ("optimizer.name=sgd", "task.dropout=0")
    full, mixed = (last_weights(reference(*overrides, *extra)) for extra in ((), (f"precision={precision}",)))
    assert 0 < (full["head.weight"] - mixed["head.weight"]).abs().max() < 0.02


def test_compiled_model_keeps_plain_names_and_results(reference, tmp_path):
    overrides = ("optimizer.name=sgd", "task.dropout=0")
    run(*toy.train(tmp_path, *overrides, "train.compile=true"), before=compile_without_a_compiler)
    assert_same_weights(tmp_path, reference(*overrides), atol=1e-6)


def compile_without_a_compiler():
    torch.compile = partial(torch.compile, backend="aot_eager")
