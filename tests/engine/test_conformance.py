"""Promise 8: each habit gives a plain loop's weights, also when it is killed and resumed, and on two ranks."""

import copy
import signal
from collections import defaultdict
from functools import partial

import pytest
import torch

from engines import Engine
from engines.saving import checkpoints
from engines.saving.weights import read_model_state
from engines.train.step import Updater
from tests.support.habits import CONFIG, STEPS
from tests.support.loader_habits import HABITS
from tests.support.processes import Job, die_in_step, last_checkpoint, run, saved_steps


def overrides_of(habit):
    return [f"task_class={habit.__module__}.{habit.__name__}", *habit.overrides]


def final_state(habit, run_dir):
    assert saved_steps(run_dir)[-1] == STEPS
    return read_model_state(checkpoints.verify(last_checkpoint(run_dir)), averaged=habit.file == "ema.safetensors")


@pytest.fixture(scope="module", params=HABITS.values(), ids=HABITS)
def outcome(request, tmp_path_factory):
    """The habit, what an undisturbed run made of it, and what the plain loop makes of the same batches."""
    habit, run_dir, batches = request.param, tmp_path_factory.mktemp("habit"), defaultdict(list)
    take_step = Updater.step

    def watch(self, number, loaded):
        for name, (whole_batch,) in loaded.items():
            batches[name].append(copy.deepcopy(whole_batch.batch))
        return take_step(self, number, loaded)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        patch.setattr(Updater, "step", watch)
        Engine(CONFIG, overrides=overrides_of(habit), run_dir=run_dir).train()
    model = habit().build_model()
    habit().plain(model, batches)
    return habit, final_state(habit, run_dir), dict(model.state_dict())


def killed_and_resumed(habit, run_dir, *more, ranks):
    arguments = ("--mode", "train", "--config", CONFIG, "--run_dir", run_dir, *overrides_of(habit), *more)
    job = Job(*arguments, ranks=ranks, before=partial(die_in_step, 8)).wait()
    assert -signal.SIGKILL in job.codes and saved_steps(run_dir)[-1] == 6, job.output
    run(*arguments, ranks=ranks)
    return final_state(habit, run_dir)


def test_it_equals_the_plain_loop(outcome):
    _, trained, plain = outcome
    torch.testing.assert_close(trained, plain, rtol=0, atol=1e-5)


def test_it_resumes_to_the_same_bits(outcome, tmp_path):
    habit, trained, _ = outcome
    torch.testing.assert_close(killed_and_resumed(habit, tmp_path, ranks=1), trained, rtol=0, atol=0)


def test_it_equals_the_plain_loop_on_two_ranks_with_accumulation_and_a_resume(outcome, tmp_path):
    habit, _, plain = outcome
    trained = killed_and_resumed(habit, tmp_path, "train.micro_batch_size=3", ranks=2)
    torch.testing.assert_close(trained, plain, rtol=0, atol=1e-5)
