"""Everyday PyTorch habits, each written twice: as a Task, and as the plain loop that it must equal.

A `plain` method uses no part of the engine's training. It gets a fresh model and the run's whole batches.
"""

import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import IterableDataset, TensorDataset

from engines import EvalSet, Logged, Objective, Scheduled, Stream, Task

CONFIG = Path(__file__).with_name("habits.yaml")
STEPS, STEPS_PER_EPOCH, LR = 12, 3, 0.1
HABITS = {}


def table(size, seed):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs.sum(dim=1, keepdim=True).sin())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, inputs):
        return self.head(self.backbone(inputs).tanh())


def error(model, batch):
    return F.mse_loss(model(batch[0]).float(), batch[1])


def descend(loss, *optimizers):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()


def sgd(parameters):
    return SGD(parameters, lr=LR, momentum=0.9)


class Habit(Task):
    overrides = ()
    file = "model.safetensors"  # the one that `plain` predicts
    eval_func_maps = {"val": lambda model, batch: {"mse": (model(batch[0]) - batch[1]).square().sum()}}

    def __init_subclass__(cls):
        super().__init_subclass__()
        if cls.__module__ == __name__:
            HABITS[cls.__name__] = cls

    def prepare_data(self):
        vars(self.config.optimizer)  # one config serves every habit, also those with optimizers of their own

    def network(self):
        return Net()

    def build_model(self):
        torch.manual_seed(1)
        return self.network()

    def streams(self):
        return {"train": Stream(table(21, seed=0))}  # batches of 8, 8 and 5

    def loss(self, model, batch, step):
        return error(model, batch)

    def plain(self, model, batches):
        optimizer = sgd(model.parameters())
        for batch in batches["train"]:
            descend(error(model, batch), optimizer)


class Louder(nn.Module):
    """Depends on its mode as dropout does, without drawing anything."""

    def forward(self, inputs):
        return inputs * 1.5 if self.training else inputs


class ReturnedInEvalMode(Habit):
    def network(self):
        return nn.Sequential(Louder(), Net()).eval()

    def plain(self, model, batches):
        Habit.plain(self, model.train(), batches)


class FrozenBatchNorm(Habit):
    def network(self):
        return nn.Sequential(nn.BatchNorm1d(4).eval(), Net())

    def eval_sets(self):
        return {"val": EvalSet(table(5, seed=1))}


class KeepsNormsFrozen(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)[0].eval()
        return self


class OverriddenTrain(FrozenBatchNorm):
    def network(self):
        return KeepsNormsFrozen(nn.BatchNorm1d(4), Net())

    plain = ReturnedInEvalMode.plain


class FreezeInInitWeights(Habit):
    def init_weights(self, model):
        model.backbone.requires_grad_(False)

    def plain(self, model, batches):
        model.backbone.requires_grad_(False)
        super().plain(model, batches)


class Thaw(Habit):
    def network(self):
        model = Net()
        model.backbone.requires_grad_(False)
        return model

    def before_step(self, model, run):
        if run.step == 3:
            model.backbone.requires_grad_(True)

    def plain(self, model, batches):
        optimizer = sgd(model.parameters())
        for number, batch in enumerate(batches["train"]):
            model.backbone.requires_grad_(number >= 3)
            descend(error(model, batch), optimizer)


class ThawWithSharedFrozenWeights(Thaw):
    overrides = ("checkpoint.share_frozen=true",)


class ThawAndRefreezeInTheLoss(Thaw):
    before_step = Task.before_step

    def optimizers(self, model):
        return {"main": sgd(model.parameters())}

    def loss(self, model, batch, step):
        if step.number in (2, 9):
            model.backbone.requires_grad_(step.number == 2)
        return error(model, batch)

    def plain(self, model, batches):
        optimizer = sgd(model.parameters())
        for number, batch in enumerate(batches["train"]):
            model.backbone.requires_grad_(2 <= number < 9)
            descend(error(model, batch), optimizer)


class ThawWithAverage(Thaw):
    overrides, file = ("train.ema_decay=0.1",), "ema.safetensors"

    def plain(self, model, batches):
        optimizer, average = sgd(model.parameters()), copy.deepcopy(model.state_dict())
        for number, batch in enumerate(batches["train"]):
            model.backbone.requires_grad_(number >= 3)
            descend(error(model, batch), optimizer)
            average = {name: 0.1 * average[name] + 0.9 * value for name, value in model.state_dict().items()}
        model.load_state_dict(average)


class AddParamGroup(Thaw):
    def optimizers(self, model):
        return {"main": sgd(model.head.named_parameters())}

    def before_step(self, model, run):
        if run.step == 3:
            named = model.backbone.requires_grad_().named_parameters(prefix="backbone")
            run.optimizers["main"].add_param_group({"params": named, "lr": 0.03})

    def plain(self, model, batches):
        optimizer = sgd(model.head.parameters())
        for number, batch in enumerate(batches["train"]):
            if number == 3:
                optimizer.add_param_group({"params": model.backbone.requires_grad_().parameters(), "lr": 0.03})
            descend(error(model, batch), optimizer)


class OwnOptimizers(Habit):
    """Two optimizers and one loss."""

    def optimizers(self, model):
        return {"backbone": sgd(model.backbone.parameters()), "head": AdamW(model.head.parameters(), lr=0.01)}

    def plain(self, model, batches):
        optimizers = self.optimizers(model).values()
        for batch in batches["train"]:
            descend(self.loss(model, batch, None), *optimizers)


class SparseEmbedding(OwnOptimizers):
    def network(self):
        return nn.ModuleDict({"table": nn.Embedding(9, 4, sparse=True), "net": Net()})

    def optimizers(self, model):
        return {"sparse": torch.optim.SparseAdam(model.table.parameters(), 0.01), "dense": sgd(model.net.parameters())}

    def loss(self, model, batch, step):
        self.calls = step.number if step else getattr(self, "calls", -1) + 1
        rows = model.table((batch[0][:, 0].abs() * 4).long() % 9) if self.calls % 3 else batch[0]  # not in every step
        return error(model.net, (rows, batch[1]))


class SparseEmbeddingWithClippedSgd(SparseEmbedding):
    overrides, optimizers = ("train.clip_norm=0.3",), Task.optimizers

    def plain(self, model, batches):
        model.table.sparse = False  # clip_grad_norm_ takes no sparse gradient, and SGD's steps are the same
        optimizer = sgd(model.parameters())
        for batch in batches["train"]:
            optimizer.zero_grad()
            self.loss(model, batch, None).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()


class ParameterOutsideTheModel(OwnOptimizers):
    def optimizers(self, model):
        self.log_variance = nn.Parameter(torch.zeros(()))
        return {"main": sgd([*model.parameters(), self.log_variance])}

    def loss(self, model, batch, step):
        return error(model, batch) * (-self.log_variance).exp() * 0.3 + 0.3 * self.log_variance


class Shrinking(SGD):
    """Keeps state in two ways that published optimizers do: on itself, and under a key that is no parameter."""

    steps = 0

    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        self.steps += 1
        self.state["factor"] = self.state.get("factor", 1.0) * 0.99
        if self.steps % 5 == 0:
            self.param_groups[0]["params"][0] *= self.state["factor"]

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps = state["steps"]


class OptimizerWithItsOwnState(OwnOptimizers):
    def optimizers(self, model):
        return {"main": Shrinking(model.parameters(), lr=LR)}


class ScheduleFree(Habit):
    file = "ema.safetensors"

    def optimizers(self, model):
        from schedulefree import AdamWScheduleFree

        return {"main": AdamWScheduleFree(model.parameters(), lr=0.01, warmup_steps=3)}

    def eval_sets(self):
        return {"val": EvalSet(table(5, seed=1))}

    def plain(self, model, batches):
        optimizer = self.optimizers(model)["main"]
        optimizer.train()
        for batch in batches["train"]:
            descend(error(model, batch), optimizer)
        optimizer.eval()


class Lbfgs(Habit):
    def network(self):
        return nn.Linear(4, 1).double()  # its curvature estimates would magnify float32's rounding

    def optimizers(self, model):
        return {"main": torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3, history_size=4)}

    def loss(self, model, batch, step):
        return F.mse_loss(model(batch[0].double()), batch[1].double())

    def plain(self, model, batches):
        optimizer = self.optimizers(model)["main"]
        for batch in batches["train"]:

            def closure(batch=batch):
                optimizer.zero_grad()
                (loss := self.loss(model, batch, None)).backward()
                return loss

            optimizer.step(closure)


class OneCycle(Habit):
    def scheduler(self, optimizer):
        return lr_scheduler.OneCycleLR(optimizer, max_lr=0.2, total_steps=STEPS)

    def schedulers(self, run):
        return [self.scheduler(run.optimizers["main"])]

    def plain(self, model, batches):
        optimizer = sgd(model.parameters())
        scheduler = self.scheduler(optimizer)
        for batch in batches["train"]:
            descend(error(model, batch), optimizer)
            scheduler.step()


class WarmUpThenMilestones(OneCycle):
    def scheduler(self, optimizer):
        rise = lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 3)
        return lr_scheduler.SequentialLR(optimizer, [rise, lr_scheduler.MultiStepLR(optimizer, [2, 6], 0.5)], [3])


class SchedulerByEpochOnOneOptimizer(OwnOptimizers):
    def schedulers(self, run):
        return [Scheduled(lr_scheduler.ExponentialLR(run.optimizers["head"], 0.5), every="epoch")]

    def plain(self, model, batches):
        optimizers = self.optimizers(model)
        scheduler = lr_scheduler.ExponentialLR(optimizers["head"], 0.5)
        for number, batch in enumerate(batches["train"], start=1):
            descend(error(model, batch), *optimizers.values())
            if number % STEPS_PER_EPOCH == 0:
                scheduler.step()


class Plateau(Habit):
    def eval_sets(self):
        return {"val": EvalSet(table(5, seed=1))}

    def scheduler(self, optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=0, threshold=0.5)

    def schedulers(self, run):
        return [Scheduled(self.scheduler(run.optimizers["main"]), metric="val/mse")]

    def plain(self, model, batches):
        optimizer = sgd(model.parameters())
        scheduler = self.scheduler(optimizer)
        for number, batch in enumerate(batches["train"], start=1):
            descend(error(model, batch), optimizer)
            if number % STEPS_PER_EPOCH == 0:
                scheduler.step(error(model, table(5, seed=1).tensors).item())
                assert number != 6 or optimizer.param_groups[0]["lr"] < LR  # at the checkpoint that is resumed


class TorchStepHook(Habit):
    def optimizers(self, model):
        optimizer = sgd(model.parameters())
        optimizer.register_step_post_hook(lambda *_: model.head.weight.data.clamp_(-0.2, 0.2))
        return {"main": optimizer}

    plain = OwnOptimizers.plain


class SettingsWrittenByHand(Habit):
    def after_step(self, model, run):
        if run.step in (2, 8):
            group = run.optimizers["main"].param_groups[0]
            group["lr"], group["weight_decay"] = group["lr"] / 2, group["weight_decay"] + 0.1

    def plain(self, model, batches):
        optimizer = sgd(model.parameters())
        for number, batch in enumerate(batches["train"], start=1):
            descend(error(model, batch), optimizer)
            if number in (2, 8):
                optimizer.param_groups[0]["lr"] /= 2
                optimizer.param_groups[0]["weight_decay"] += 0.1


class MeanTeacherOnTwoStreams(Habit):
    def network(self):
        return nn.ModuleDict({"student": (student := Net()), "teacher": copy.deepcopy(student).requires_grad_(False)})

    def streams(self):
        return {"train": Stream(table(26, seed=0), drop_last=True), "extra": Stream(table(50, seed=2), batch_share=2)}

    def objectives(self):
        return [Objective("both", self.loss, stream=["train", "extra"])]

    def loss(self, model, batch, step):
        extra = batch["extra"][0]
        agreement = F.mse_loss(model.student(extra * 1.2), model.teacher(extra))
        return {
            "error": error(model.student, batch["train"]),
            "agreement": agreement,
            "size": Logged(extra.abs().mean()),
        }

    @torch.no_grad()
    def after_step(self, model, run):
        for teacher, student in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            teacher.lerp_(student, 0.2)

    def plain(self, model, batches):
        optimizer = sgd(model.student.parameters())
        for train, extra in zip(batches["train"], batches["extra"], strict=True):
            terms = self.loss(model, {"train": train, "extra": extra}, None)
            descend(terms["error"] + terms["agreement"], optimizer)
            self.after_step(model, None)


class TeacherKeptOnTheTask(Habit):
    def network(self):
        model = Net()
        self.teacher = torch.optim.swa_utils.AveragedModel(model)
        return model

    def loss(self, model, batch, step):
        return error(model, batch) + F.mse_loss(model(batch[0]), self.teacher(batch[0]).detach())

    def after_step(self, model, run):
        self.teacher.update_parameters(model)

    def plain(self, model, batches):
        optimizer, self.teacher = sgd(model.parameters()), torch.optim.swa_utils.AveragedModel(model)
        for batch in batches["train"]:
            descend(self.loss(model, batch, None), optimizer)
            self.teacher.update_parameters(model)


class TeacherLoadedInInitWeights(Habit):
    def network(self):
        self.teacher = nn.Linear(4, 1).requires_grad_(False)
        return Net()

    def init_weights(self, model):
        self.teacher.weight.fill_(0.3), self.teacher.bias.zero_()

    def loss(self, model, batch, step):
        return error(model, (batch[0], self.teacher(batch[0])))

    def plain(self, model, batches):
        optimizer = sgd(model.parameters())
        for inputs, _ in batches["train"]:
            descend(error(model, (inputs, 0.3 * inputs.sum(dim=1, keepdim=True))), optimizer)


class NotesAcrossStreams(Habit):
    def streams(self):
        return {"train": Stream(table(24, seed=0)), "extra": Stream(table(50, seed=2))}

    def objectives(self):
        return [Objective("carry", self.carry, stream="extra"), Objective("mix", self.loss)]

    def carry(self, model, batch, step):
        step.shared["extra"] = batch[0]
        return {}

    def loss(self, model, batch, step):
        return error(model, (batch[0] + 0.3 * step.shared["extra"], batch[1]))

    def plain(self, model, batches):
        optimizer = sgd(model.parameters())
        for train, extra in zip(batches["train"], batches["extra"], strict=True):
            descend(error(model, (train[0] + 0.3 * extra[0], train[1])), optimizer)


class InfoNce(Habit):
    def network(self):
        model = nn.ModuleDict({"left": nn.Linear(4, 3), "right": nn.Linear(4, 3)})
        model.sharpness = nn.Parameter(torch.ones(()))
        return model

    def objectives(self):
        return [Objective("contrast", self.loss, encode=self.encode)]

    def encode(self, model, batch, step):
        return model.left(batch[0]), model.right(batch[0].flip(1))

    def loss(self, model, features, step):
        left, right = features
        return F.cross_entropy(model.sharpness * left @ right.T, torch.arange(len(left)))

    def plain(self, model, batches):
        optimizer = sgd(model.parameters())
        for batch in batches["train"]:
            descend(self.loss(model, self.encode(model, batch, None), None), optimizer)


class QueueOfNegatives(InfoNce):
    def network(self):
        model = super().network()
        model.register_buffer("queue", torch.zeros(12, 3))
        return model

    def encode(self, model, batch, step):
        batch[0].mul_(0.5)
        return super().encode(model, batch, step)

    def loss(self, model, features, step):
        keys = torch.cat([features[1].detach(), model.queue])
        model.queue = keys[:12].clone()
        return F.cross_entropy(features[0] @ keys.T, torch.arange(len(features[0])))


class Gan(Habit):
    def network(self):
        return nn.ModuleDict({"maker": nn.Linear(1, 4), "critic": Net()})

    def optimizers(self, model):
        return {name: Adam(part.parameters(), lr=0.01) for name, part in model.items()}

    def objectives(self):
        return [
            Objective("critic", self.judge, optimizer="critic"),
            Objective("maker", self.fool, optimizer="maker", every=2),
        ]

    def judge(self, model, batch, step):
        return (
            F.softplus(-model.critic(batch[0])).mean() + F.softplus(model.critic(model.maker(batch[1]).detach())).mean()
        )

    def fool(self, model, batch, step):
        return F.softplus(-model.critic(model.maker(batch[1]))).mean()

    def plain(self, model, batches):
        optimizers = self.optimizers(model)
        for number, batch in enumerate(batches["train"]):
            descend(self.judge(model, batch, None), optimizers["critic"])
            if number % 2 == 0:
                descend(self.fool(model, batch, None), optimizers["maker"])


class PruneAfterEachEvaluation(Habit):
    def network(self):
        model = Net()
        prune.identity(model.backbone, "weight")
        return model

    def eval_sets(self):
        return {"val": EvalSet(table(5, seed=1))}

    def after_evaluation(self, model, run, scores):
        sizes = (model.backbone.weight_orig.abs() * model.backbone.weight_mask).flatten()
        model.backbone.weight_mask.view(-1)[sizes.argsort()[: int((sizes == 0).sum()) + 4]] = 0

    def plain(self, model, batches):
        optimizer = sgd(model.parameters())
        for number, batch in enumerate(batches["train"], start=1):
            descend(error(model, batch), optimizer)
            if number % STEPS_PER_EPOCH == 0 and number < STEPS:  # the last checkpoint is older than the last call
                self.after_evaluation(model, None, None)


class Lazy(Habit):
    def network(self):
        return nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(1))

    def init_weights(self, model):
        torch.manual_seed(2)
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.3)

    def plain(self, model, batches):
        model(torch.zeros(1, 4))
        self.init_weights(model)
        super().plain(model, batches)


class Annealed(Net):
    gain = 2.0

    def forward(self, inputs):
        return super().forward(inputs * self.gain)

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]


class ExtraState(Habit):
    def network(self):
        return Annealed()

    def after_step(self, model, run):
        model.gain *= 0.9

    def plain(self, model, batches):
        optimizer = sgd(model.parameters())
        for batch in batches["train"]:
            descend(error(model, batch), optimizer)
            model.gain *= 0.9


class Rows(IterableDataset):
    def __iter__(self):
        return iter(table(21, seed=0))


class PlainIterable(Habit):
    def streams(self):
        return {"train": Stream(Rows())}


class ShuffledStream(Habit):
    def streams(self):
        from datasets import Dataset

        rows = Dataset.from_dict({"index": range(60)}).to_iterable_dataset(num_shards=3).shuffle(seed=0, buffer_size=20)
        return {"train": Stream(rows, transform=lambda row: table(60, seed=0)[row["index"]])}
