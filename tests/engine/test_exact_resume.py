"""Promises 1 and 2: the same bits after a kill, and the same weights on any process count."""

import signal
from functools import partial

import pytest

from engines.feeding.ordering import Order
from engines.runtime.storage import read_json_lines
from tests.support import toy
from tests.support.processes import Job, assert_same_weights, die_in_step, run, saved_steps

EVERYTHING = ("task.three_objectives=true", "task.mixed=true", "task.batch_norm=true", "train.ema_decay=0.9",
              "train.micro_batch_size=5", "task.size=27")  # fmt: skip
SGD = ("optimizer.name=sgd", "optimizer.lr=0.1")  # Adam would magnify rounding, and hide a wrong gradient scale


def kill(run_dir, step, *overrides, ranks=1):
    job = Job(*toy.train(run_dir, *overrides), ranks=ranks, before=partial(die_in_step, step)).wait()
    assert -signal.SIGKILL in job.codes, job.output


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_kill_mid_epoch_with_workers(reference, tmp_path, ranks):
    kill(tmp_path, 6, "train.num_workers=2", ranks=ranks)
    assert saved_steps(tmp_path)[-1] == 4  # one step into the second epoch
    run(*toy.train(tmp_path, "train.num_workers=1"), ranks=ranks)
    whole = reference(ranks=ranks)
    assert_same_weights(tmp_path, whole)
    logs = [read_json_lines(folder / "metrics.jsonl") for folder in (tmp_path, whole)]
    assert [line["step"] for line in logs[0]] == list(range(1, 13))
    assert [line["loss"] for line in logs[0]] == [line["loss"] for line in logs[1]]


@pytest.mark.parametrize("ranks", [1, 3])
def test_kill_with_objectives_mix_batch_norm_and_average(reference, tmp_path, ranks):
    kill(tmp_path, 6, *EVERYTHING, ranks=ranks)
    run(*toy.train(tmp_path, *EVERYTHING), ranks=ranks)
    for file in ("model.safetensors", "ema.safetensors", "optimizer.safetensors"):
        assert_same_weights(tmp_path, reference(*EVERYTHING, ranks=ranks), file=file)


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 3)])
def test_resume_on_another_process_count(reference, tmp_path, before, after):
    overrides = (*SGD, "task.three_objectives=true")
    kill(tmp_path, 6, *overrides, ranks=before)
    run(*toy.train(tmp_path, *overrides), ranks=after)
    assert_same_weights(tmp_path, reference(*overrides), atol=2e-6)


def test_unset_micro_batch_is_fixed_at_the_start(reference, tmp_path):
    kill(tmp_path, 6, *SGD, "train.micro_batch_size=null", ranks=2)
    run(*toy.train(tmp_path, *SGD, "train.micro_batch_size=null"))
    assert_same_weights(tmp_path, reference(*SGD, "train.micro_batch_size=5"), atol=2e-6)


def test_resume_reads_no_skipped_sample(tmp_path):
    kill(tmp_path / "run", 6)
    run(*toy.train(tmp_path / "run"), env={"TOY_READS": str(tmp_path / "reads")})
    remaining = [index for _, index, _ in Order(0, "main", [23], [1]).draws(33, 4 * 23)]
    assert list(map(int, (tmp_path / "reads").read_text().split())) == remaining


def test_another_seed_gives_other_weights(reference):
    with pytest.raises(AssertionError, match="not close"):
        assert_same_weights(reference(), reference("seed=1"), atol=1e-2)


@pytest.mark.parametrize(("before", "after", "atol"), [(1, 1, 0), (2, 1, 2e-6)])
def test_streamed_dataset_resumes_from_its_state(reference, tmp_path, before, after, atol):
    overrides = (*SGD, "task.streamed=true", "train.max_steps=9")
    kill(tmp_path, 6, *overrides, "train.num_workers=2", ranks=before)
    run(*toy.train(tmp_path, *overrides), ranks=after, env={"TOY_READS": str(tmp_path / "reads")})
    reads = list(map(int, (tmp_path / "reads").read_text().split()))
    assert len(reads) == 50 and sorted(reads[6:29]) == list(range(23))  # the rest of a pass, then a whole one
    assert_same_weights(tmp_path, reference(*overrides), atol=atol)
