"""Reading in one call gives what reading singly does; streams resume; and memory or a dead worker is not the data."""

import os
import random
import signal
from functools import partial

import datasets
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from engines import Config, Engine, Stream, UserError
from engines.errors import RunFailed
from engines.feeding.bulk_reading import bulk_reader
from engines.feeding.plan import Slot
from engines.feeding.reading import SampleReader
from engines.saving.checkpoints import verify
from tests.support import habits
from tests.support.habits import CONFIG
from tests.support.processes import assert_same_weights, run, saved_steps

RNG = np.random.default_rng(0)
COLUMNS = {
    "vector": RNG.normal(size=(30, 4)).tolist(),
    "matrix": RNG.integers(9, size=(30, 2, 3)).tolist(),
    "label": RNG.integers(5, size=30).tolist(),
    "weight": RNG.normal(size=30).tolist(),
    "flag": (RNG.normal(size=30) > 0).tolist(),
}


def table(**more):
    return datasets.Dataset.from_dict(COLUMNS | more)


def pictures():
    from PIL import Image

    return datasets.Dataset.from_dict({"image": [Image.new("RGB", (3, 2), (n, 0, 0)) for n in range(30)]})


PLAIN = {
    "tensors": lambda: TensorDataset(torch.randn(4, 30).T, torch.arange(30)),
    "tensor": lambda: torch.randn(30, 2),
    "array": lambda: RNG.normal(size=(30, 2)),
    "subset": lambda: Subset(Subset(TensorDataset(torch.arange(90)), range(-20, 50)), torch.arange(60).flip(0)[::2]),
    "table": table,
    "torch table": lambda: table().with_format("torch"),
    "with text": lambda: table(name=list(map(str, range(30)))).with_format("torch"),
    "shuffled columns": lambda: table().shuffle(seed=1).with_format("torch", columns=["label", "vector"]),
    "other columns": lambda: table().with_format("torch", columns=["vector"], output_all_columns=True),
    "with a type": lambda: table().with_format("torch", dtype=torch.float16),
    "joined": lambda: datasets.concatenate_datasets([table().select(range(9)), table()]).with_format("torch"),
    "records": lambda: table(box=[{"x": n, "y": [n, 1.5]} for n in range(30)]),
}


def assert_same(one, other):
    assert type(one) is type(other)
    if isinstance(one, dict):
        assert list(one) == list(other)
        one, other = list(one.values()), list(other.values())
    if isinstance(one, list | tuple):
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    elif isinstance(one, torch.Tensor | np.ndarray):
        torch.testing.assert_close(one, other, rtol=0, atol=0, check_stride=True)
    else:
        assert one == other


@pytest.mark.parametrize("make", PLAIN.values(), ids=PLAIN)
def test_one_call_gives_what_single_reads_do(make):
    dataset, rng = make(), random.Random(0)
    reader = bulk_reader(dataset)
    for size in (1, 2, 7, 40):
        indices = rng.choices(range(30), k=size)
        singly = [dataset[index] for index in indices]
        assert_same(reader.samples(indices), singly)
        assert_same(reader.stacked(indices), default_collate(singly))


def test_a_ragged_column_reaches_its_collate_function_as_single_reads_do():
    dataset = table(tokens=[list(range(n % 3 + 1)) for n in range(30)]).with_format("torch")
    for indices in ([0, 1, 2], [0, 3]):
        assert_same(bulk_reader(dataset).batch(indices, list), [dataset[index] for index in indices])


class Jittered(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.rand(())

    def __getitems__(self, indices):
        return list(self.tensors[0][indices] + 100 + torch.rand(len(indices)))


def test_what_may_draw_is_read_singly_unless_it_asks():
    assert bulk_reader(table().with_transform(dict)) is None
    assert bulk_reader(pictures().with_format("torch")) is None
    assert bulk_reader(Subset(Jittered(torch.zeros(30)), [1])) is None
    assert bulk_reader(table(gaps=[None, *range(29)]).with_format("torch")) is None
    singly, batched = (SampleReader("s", Stream(Jittered(torch.zeros(30)), batched=b), Config()) for b in (False, True))
    assert singly(Slot(0, 0, 8, 1)).batch[4:].equal(singly(Slot(0, 4, 8, 1)).batch)
    assert singly(Slot(0, 0, 8, 1)).batch.max() < 1 and batched(Slot(0, 0, 8, 1)).batch.min() >= 100
    assert batched(Slot(0, 0, 8, 1)).batch.equal(batched(Slot(0, 0, 8, 1)).batch)


def test_transforms_and_collate_functions_draw_the_same_after_one_call():
    def collate(samples):
        return default_collate(samples) + torch.rand(()) + random.random()

    def read(dataset, transform):
        return SampleReader("s", Stream(dataset, collate, transform=transform), Config())(Slot(0, 3, 11, 1)).batch

    rows = torch.arange(30.0)
    for transform in (None, lambda row: row + np.random.rand()):
        assert read(rows, transform).equal(read(list(rows), transform))


class Ids(habits.Habit):
    def __init__(self, stream):
        super().__init__()
        self.stream, self.ids = stream, []

    def streams(self):
        return {"train": self.stream}

    def loss(self, model, batch, step):
        self.ids.append(batch["id"].tolist())
        return model(torch.ones(4)).sum()


def ids_seen(make_stream, run_dir, *lengths):
    tasks = [Ids(make_stream()) for _ in lengths]
    for task, steps in zip(tasks, lengths, strict=True):
        Engine(
            CONFIG, task=task, run_dir=run_dir, overrides=[f"train.max_steps={steps}", "checkpoint.every_steps=99"]
        ).train()
    return [batch for task in tasks for batch in task.ids]


def shuffled_stream():
    rows = datasets.Dataset.from_dict({"id": range(200)}).to_iterable_dataset(num_shards=4)
    return Stream(rows.shuffle(seed=0, buffer_size=100))


def test_a_shuffled_stream_loses_and_repeats_nothing_across_resumes(tmp_path):
    whole = ids_seen(shuffled_stream, tmp_path / "whole", 50)
    assert ids_seen(shuffled_stream, tmp_path / "cut", 5, 25, 31, 50) == whole
    assert sorted(np.ravel(whole[:25])) == sorted(np.ravel(whole[25:])) == list(range(200))
    assert whole[:25] != whole[25:]


def test_a_stream_with_a_state_and_random_draws_resumes_exactly(tmp_path):
    def jittered():
        rows = datasets.Dataset.from_dict({"id": range(70)}).to_iterable_dataset()
        return Stream(
            rows.map(lambda rows: {"id": [random.randrange(999) for _ in rows["id"]]}, batched=True, batch_size=7)
        )

    assert ids_seen(jittered, tmp_path / "cut", 3, 6) == ids_seen(jittered, tmp_path / "whole", 6)


class Unseeded(IterableDataset):
    def __iter__(self):
        return ({"id": index} for index in random.Random().sample(range(99), 99))


def test_a_stream_that_cannot_be_replayed_is_refused(tmp_path):
    with pytest.raises(UserError, match="cannot resume exactly"):
        ids_seen(lambda: Stream(Unseeded()), tmp_path, 2, 4)


def test_drop_last_gives_full_batches_and_leaves_out_other_samples_each_epoch(tmp_path):
    batches = ids_seen(lambda: Stream([{"id": n} for n in range(21)], drop_last=True), tmp_path, 12)
    epochs = [set(np.ravel(batches[start : start + 2])) for start in range(0, 12, 2)]
    assert {len(epoch) for epoch in epochs} == {16} and len(set().union(*epochs)) == 21


class Greedy(list):
    def __getitem__(self, index):
        if index == 3:
            raise MemoryError
        return super().__getitem__(index)


def test_running_out_of_memory_in_a_read_takes_no_stand_in(tmp_path):
    task = Ids(Stream(Greedy({"id": n} for n in range(90))))
    with pytest.raises(RunFailed, match="Ran out of memory while reading"):
        Engine(CONFIG, task=task, run_dir=tmp_path, overrides=["train.max_skipped_samples=5"]).train()
    assert saved_steps(tmp_path)[-1] == len(task.ids) > 0


class KillsItsWorker(habits.Habit):
    def after_step(self, model, run):
        if run.step == 2 and "KILL" in os.environ and run.is_main:
            psutil.Process().children()[0].send_signal(signal.SIGKILL)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_worker_gives_one_message_and_loses_no_step(tmp_path, ranks):
    def train(name, **options):
        settings = (f"task_class={__name__}.KillsItsWorker", "train.num_workers=1", "checkpoint.every_steps=99")
        return run(
            "--mode", "train", "--config", CONFIG, "--run_dir", tmp_path / name, *settings, ranks=ranks, **options
        )

    output = train("cut", env={"KILL": "1"}, code=1).output
    assert output.count("worker was killed by SIGKILL") == 1 and "Traceback" not in output
    assert saved_steps(tmp_path / "cut")[-1] >= 2
    train("cut")
    train("whole")
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")


class Cramped(habits.Habit):
    def __init__(self, room):
        super().__init__()
        self.room = room

    def network(self):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.2), habits.Net())

    def streams(self):
        return {"train": Stream(habits.table(32, seed=0))}

    def loss(self, model, batch, step):
        if len(batch[0]) > self.room:
            torch.empty(2**60, dtype=torch.uint8)  # a real failure of the allocator
        return super().loss(model, batch, step)


def test_auto_finds_the_largest_micro_batch_leaves_no_trace_and_keeps_it_on_resume(tmp_path):
    def train(name, room, *overrides):
        return Engine(CONFIG, task=Cramped(room), run_dir=tmp_path / name, overrides=overrides).train()

    train("auto", 5, "train.micro_batch_size=auto", "train.max_steps=4")
    assert verify(train("auto", 99, "train.micro_batch_size=auto").checkpoint).manifest["micro_batch_size"] == 5
    train("five", 5, "train.micro_batch_size=5")
    assert_same_weights(tmp_path / "auto", tmp_path / "five")
    with pytest.raises(RunFailed, match=r"out of memory in step 1.*train\.micro_batch_size"):
        train("eight", 5)
    with pytest.raises(UserError, match="or to auto"):
        train("typo", 5, "train.micro_batch_size=max")


class Hungry(habits.Habit):
    def loss(self, model, batch, step):
        self.kept = None
        self.kept = torch.empty(
            len(batch[0]), 2**29, dtype=torch.uint8
        )  # untouched, so the kernel would grant any size
        return super().loss(model, batch, step)


def pretend_free_memory(size):
    real = psutil.virtual_memory()
    psutil.virtual_memory = lambda: real._replace(available=size)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux grants more memory than it has")
def test_auto_stays_within_the_free_memory_of_a_cpu(tmp_path):
    settings = (f"task_class={__name__}.Hungry", "train.micro_batch_size=auto", "train.max_steps=1")
    job = run(
        "--mode",
        "train",
        "--config",
        CONFIG,
        "--run_dir",
        tmp_path,
        *settings,
        before=partial(pretend_free_memory, 2**31),
    )
    assert "auto chose 3." in job.output
