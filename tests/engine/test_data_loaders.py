"""DataLoaders and `set_epoch`, beyond what the conformance test holds to a plain loop."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from engines import Engine, EvalFunc, PerSample, Stream, Task, UserError
from engines.runtime.storage import read_json_lines
from tests.support.loader_habits import TokenBudget
from tests.support.processes import saved_steps


class Rows:
    epoch = None

    def __init__(self, size=8):
        self.size = size

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, self.epoch or 0])


class Seen(EvalFunc):
    def score(self, model, batch, indices):
        return {"rows": PerSample(batch[:, 0]), "listed": list(indices)}

    def summarise(self, totals, num_samples):
        return {"rows": totals["rows"].tolist(), "listed": totals["listed"]}


class Watching(Task):
    eval_func_maps = {"val": Seen}

    def __init__(self, train, val=None, hook=None):
        super().__init__()
        self.make, self.val, self.hook, self.seen = train, val, hook, []

    def build_model(self):
        return nn.Linear(2, 1)

    def streams(self):
        self.stream = self.make()
        return {"train": self.stream}

    def eval_sets(self):
        return {} if self.val is None else {"val": self.val}

    def before_step(self, model, run):
        if self.hook and run.step == 1:
            self.hook(self.stream)

    def loss(self, model, batch, step):
        self.seen.append((step.epoch, batch.tolist()))
        return model(batch.float()).square().mean()


@pytest.fixture
def train(tmp_path):
    def call(task, *overrides, name="run"):
        (engine := Engine(task=task, overrides=["log.trackers=[]", *overrides], run_dir=tmp_path / name)).train()
        return engine

    return call


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_reaches_a_wrapped_dataset_in_time(train, workers):
    task = Watching(lambda: Stream(Subset(Rows(), range(6))))
    train(task, "train.epochs=3", "train.batch_size=4", f"train.num_workers={workers}")
    assert [(epoch, {told for _, told in batch}) for epoch, batch in task.seen] == [
        (n // 2, {n // 2}) for n in range(6)
    ]


def test_a_shuffling_loader_resumes_mid_epoch_in_the_same_order(train):
    whole, first, second = (Watching(lambda: DataLoader(Rows(), 3, shuffle=True)) for _ in range(3))
    train(whole, "train.epochs=3", name="whole")
    train(first, "train.max_steps=4"), train(second, "train.max_steps=9")
    assert first.seen + second.seen == whole.seen
    orders = [[row for epoch, batch in whole.seen if epoch == number for row, _ in batch] for number in range(3)]
    assert all(sorted(order) == list(range(8)) for order in orders) and len(set(map(tuple, orders))) == 3


def test_epochs_of_different_lengths_are_counted_saved_and_logged(train, tmp_path):
    sampler, ends = TokenBudget(17), [0]
    for _ in range(6):
        ends.append(ends[-1] + len(list(sampler)))
    task = Watching(lambda: DataLoader(Rows(21), batch_sampler=TokenBudget(17)))
    train(task, "train.epochs=6", "checkpoint.keep=9", "log.every_steps=1")
    assert saved_steps(tmp_path / "run") == ends[1:] and ends[6] != 6 * ends[1]
    epochs = [epoch for epoch in range(6) for _ in range(ends[epoch], ends[epoch + 1])]
    assert (
        [epoch for epoch, _ in task.seen]
        == [line["epoch"] for line in read_json_lines(tmp_path / "run/metrics.jsonl")]
        == epochs
    )


class Unseeded:
    def __init__(self):
        self.generator = random.Random()

    def __iter__(self):
        return iter([self.generator.sample(range(8), 8)])


def weighted():
    return DataLoader(Rows(), 4, sampler=WeightedRandomSampler([1] * 8, 8))


@pytest.mark.parametrize(
    ("make", "hook", "override", "message"),
    [
        (lambda: DataLoader(Rows(), batch_sampler=Unseeded()), None, "seed=0", "Seed its sampler's generator"),
        (lambda: DataLoader(Rows(), sampler=DistributedSampler(Rows(), 2, 0)), None, "seed=0", "out by rank"),
        (lambda: DataLoader(Rows(), 64, sampler=itertools.repeat(0)), None, "seed=0", "never to end"),
        (lambda: DataLoader(Rows(), batch_size=None), None, "seed=0", "batch_size=None"),
        (lambda: DataLoader(Rows(), 4), None, "train.batch_size=2", "batches of 4 are the global ones"),
        (weighted, lambda loader: loader.sampler.weights.mul_(2), "seed=0", "changes the sampler"),
        (weighted, lambda loader: setattr(loader.dataset, "crop", 5), "train.num_workers=1", "set_epoch"),
    ],
)
def test_what_cannot_be_resumed_or_shared_out_is_refused(train, make, hook, override, message):
    with pytest.raises(UserError, match=message):
        train(Watching(make, hook=hook), override)


@pytest.mark.parametrize(
    "options",
    [{"sampler": SubsetRandomSampler([7, 1, 4, 2]), "batch_size": 3}, {"batch_sampler": [[7, 1], [4], [2]]}],
)
def test_an_evaluation_loader_is_scored_in_the_sets_order(train, options):
    scores = train(Watching(weighted, DataLoader(Rows(), **options))).eval()["val"]
    assert scores == {"num_samples": 4, "rows": [1, 2, 4, 7], "listed": [1, 2, 4, 7]}


@pytest.mark.parametrize("options", [{"drop_last": True}, {"sampler": [1, 1, 2]}])
def test_an_evaluation_loader_that_would_miss_or_repeat_samples_is_refused(train, options):
    with pytest.raises(UserError, match=r"unscored|twice"):
        train(Watching(weighted, DataLoader(Rows(), 3, **options)))


def test_a_hook_that_changes_what_a_tasks_own_collate_reads_is_refused(train):
    class Scaling(Watching):
        def collate(self, samples):
            return torch.stack(samples) * self.scale

    task = Scaling(lambda: DataLoader(Rows(), 4, collate_fn=task.collate), hook=lambda _: setattr(task, "scale", 2))
    task.scale = 1
    with pytest.raises(UserError, match="set_epoch"):
        train(task)


def test_worker_init_fn_finds_its_dataset_in_training_and_evaluation(train):
    class Opened(Rows):
        def __getitem__(self, index):
            return torch.tensor([index, self.handle])

    def loader():
        return DataLoader(
            Opened(), 8, num_workers=1, worker_init_fn=lambda _: setattr(get_worker_info().dataset, "handle", 7)
        )

    train(task := Watching(loader, loader()))
    assert task.seen == [(0, [[row, 7] for row in range(8)])]
