"""Defaults that give a plain loop's behaviour, and refusals where a setting or a result is known to be wrong."""

import pytest
import torch
from torch import nn
from transformers import ResNetConfig, ResNetModel

from engines import Engine, Stream, Task, UserError, load_config


class Line(Task):
    def build_model(self):
        return nn.Linear(1, 1)

    def streams(self):
        return {"train": Stream(torch.ones(8, 1))}

    def loss(self, model, batch, step):
        return model(batch).square().mean()


@pytest.fixture
def train(tmp_path):
    def call(task, *overrides, steps=4, config=None):
        overrides = ["log.trackers=[]", "train.batch_size=4", f"train.max_steps={steps}", *overrides]
        (engine := Engine(config, task=task, overrides=overrides, run_dir=tmp_path)).train()
        return engine

    return call


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD])
def test_each_optimizer_has_torchs_decay(kind):
    overrides, expected = [f"optimizer.name={kind.__name__.lower()}"], kind([torch.ones(1)]).defaults["weight_decay"]
    for source in ({}, load_config({}, task=Line())):
        assert load_config(source, overrides, Line()).optimizer.weight_decay == expected


class OwnOptimizer(Line):
    def optimizers(self, model):
        return {"main": torch.optim.Adam(model.parameters(), lr=0.01, eps=self.config.optimizer.eps)}


@pytest.mark.parametrize(
    ("task", "key"),
    [
        (OwnOptimizer, "optimizer.lr=0.001"),
        (Line, "optimizer.momentum=0.5"),
        (Line, "schedule.milestones=[1]"),
        (Line, "train.init_strict=false"),
        (Line, "checkpoint.best_metric=mse"),
    ],
)
def test_a_key_that_nothing_reads_is_refused(train, task, key):
    with pytest.raises(UserError, match=f"{key.partition('=')[0]} is set, and can have no effect"):
        train(task(), key)
    train(task(), "optimizer.eps=0.001", "schedule.warmup_steps=1")


def test_keys_that_another_layer_makes_idle_or_wrong():
    with pytest.raises(UserError, match=r"train\.epochs has no effect while train\.max_steps is 3"):
        load_config({"train": {"max_steps": 3}}, ["train.epochs=5"], Line())
    with pytest.raises(UserError, match=r"Set checkpoint\.best_mode"):
        load_config({}, ["checkpoint.best_metric=quality"], Line())
    mine = {"checkpoint": {"best_metric": "quality", "best_mode": "max"}}
    assert load_config(mine, ["checkpoint.best_metric=mse"], Line()).checkpoint.mode == "min"
    assert load_config({}, task=Line()).checkpoint.every_minutes == 15


class Rolled(Line):
    def build_model(self):
        self.prior = nn.Module()
        self.listed = [nn.Linear(1, 1).requires_grad_(False)]
        self.prior.register_buffer("p", torch.arange(4.0))
        return super().build_model()

    def loss(self, model, batch, step):
        self.listed[0].bias.add_(1)
        self.prior.p.copy_(self.prior.p.roll(1))  # its sum stays the same
        return (model(batch) - self.prior.p[0]).square().mean()


def test_a_held_module_is_resumed_whatever_its_sums(train):
    train(Rolled(), steps=2)
    task = train(Rolled(), steps=3).task
    assert task.prior.p.tolist() == [1, 2, 3, 0] and task.listed[0].bias > 2


class Nested(Line):
    """A backbone as from_pretrained leaves it. Its first norm is frozen by `eval()`, and its second by its flags."""

    thaw_at = None

    def build_model(self):
        backbone = ResNetModel(ResNetConfig(embedding_size=2, hidden_sizes=[4], depths=[1])).eval()
        backbone.requires_grad_(self.thaw_at is None)
        self.norms = [module for module in backbone.modules() if isinstance(module, nn.BatchNorm2d)]
        self.norms[0].eval()
        self.norms[1].requires_grad_(False)
        self.seen = []
        return nn.ModuleDict({"backbone": backbone, "head": nn.Linear(4, 1)})

    def before_step(self, model, run):
        if run.step == self.thaw_at:
            model.backbone.requires_grad_(True)
            self.norms[1].requires_grad_(False)

    def loss(self, model, batch, step):
        self.seen.append([model.backbone.training, *(norm.training for norm in self.norms[:3])])
        return model.head(model.backbone(torch.randn(4, 3, 8, 8)).pooler_output.flatten(1)).square().mean()


@pytest.mark.parametrize("thaw_at", [None, 1, 3])
def test_a_pretrained_part_trains_from_when_its_parameters_do(train, thaw_at):
    seen = []
    for steps in (2, 4):
        task = Nested()
        task.thaw_at = thaw_at
        seen += train(task, steps=steps).task.seen
    asleep = thaw_at or 0
    assert seen == [[False] * 4] * asleep + [[True, False, False, True]] * (4 - asleep)
