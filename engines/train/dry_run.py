"""`--dry_run`: a rehearsal in a scratch folder, to find mistakes and costs before a long run."""

import copy
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import psutil
import torch
from tqdm import tqdm

from engines.errors import RunFailed, UserError
from engines.evaluate.evaluator import Evaluator, Results
from engines.infer.predictor import Predictor
from engines.runtime.ranks import Ranks, shared
from engines.runtime.signals import StopRequest
from engines.saving import checkpoints
from engines.saving.checkpoints import CHECKPOINTS
from engines.saving.scoreboard import scalars
from engines.task import Task
from engines.train.setup import Setup, set_up
from engines.train.state import capture, restore

_STEPS = 2  # the first pays for warming up; the second is timed


def dry_run(task: Task, ranks: Ranks) -> str:
    """Collective. Returns the report, and leaves nothing behind."""
    with ExitStack() as stack:
        # Beside the run folder rather than in the system's, which other machines cannot see.
        near = next(folder for folder in task.run_dir.absolute().parents if folder.is_dir())
        scratch = partial(tempfile.TemporaryDirectory, prefix=".dry_run_", dir=near)
        task.run_dir = Path(ranks.on_main(lambda: stack.enter_context(scratch())))
        setup = set_up(task, ranks, None)
        stack.enter_context(closing(setup.feeds))
        step_seconds = _time_steps(setup, ranks)
        sizes, eval_seconds = _time_evaluation(task, setup, ranks)
        checkpoint = _save_and_reload(task, setup, ranks)

    timeline, settings = setup.feeds.timeline, task.config.eval
    period = settings.every_steps or (settings.every_epochs or 0) * timeline.steps_per_epoch
    first = settings.first_epoch * timeline.steps_per_epoch
    evaluations = 1 + (max((timeline.total_steps - 1) // period - first // period, 0) if period else 0)
    parameters = list(setup.prepared.model.parameters())
    rows = {
        **{
            f"training data '{name}'": f"{found['samples']} samples" if found["samples"] else "streamed"
            for name, found in setup.inputs["data"].items()
        },
        **{f"evaluation set '{name}'": f"{size} samples" for name, size in sizes.items()},
        "parameters": f"{sum(p.numel() for p in parameters):,} "
        f"({sum(p.numel() for p in parameters if p.requires_grad):,} trained)",
        "checkpoint": _size(sum(file["bytes"] for file in checkpoint.manifest["files"].values())),
        "peak memory": _peak_memory(ranks.device),
        "steps": f"{timeline.total_steps} ({timeline.steps_per_epoch} per epoch) of about {step_seconds:.3g} s",
        "estimated run time": tqdm.format_interval(step_seconds * timeline.total_steps + eval_seconds * evaluations),
    }
    return "\n".join(["The dry run passed.", *(f"  {name:<32}{value}" for name, value in rows.items())])


def _timed(func: Callable[[], object], device: torch.device) -> float:
    started = time.perf_counter()
    func()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - started


def _time_steps(setup: Setup, ranks: Ranks) -> float:
    steps = setup.feeds.steps(ranks, 0, setup.prepared.lockstep)

    def step(number: int) -> None:
        loaded = next(steps)
        failures = ranks.gather([item.failure for items in loaded.values() for item in items if item.failure])
        if any(failures):
            raise shared(UserError(next(filter(None, failures))[0]))
        if any(update.faulty for update in setup.updater.step(number, loaded)):
            raise shared(RunFailed(f"The dry run met a non-finite loss or gradient in step {number + 1}."))

    return [_timed(partial(step, n), ranks.device) for n in range(min(_STEPS, setup.feeds.timeline.total_steps))][-1]


def _time_evaluation(task: Task, setup: Setup, ranks: Ranks) -> tuple[dict[str, int], float]:
    """Set sizes, and the seconds that scoring them all would take, judging by one batch per rank."""
    settings = task.config.eval
    tried = min(
        (settings.batch_size or setup.feeds.micro_batch_size) * ranks.count, settings.max_samples or sys.maxsize
    )
    results: Results = {}
    with (
        closing(
            Evaluator(
                task,
                setup.eval_sets,
                ranks,
                setup.feeds.micro_batch_size,
                lockstep=setup.prepared.sharded,
                max_samples=tried,
            )
        ) as evaluator,
        setup.prepared.evaluating() as forward,
    ):
        seconds = _timed(
            lambda: results.update(evaluator.run(forward, task.run_dir / "eval", StopRequest())), ranks.device
        )
    setup.prepared.rates.require_evaluations(bool(results))
    setup.prepared.rates.end_evaluation(scalars(results))  # to show a misspelt metric
    sizes = {name: len(getattr(eval_set, "indices", eval_set.dataset)) for name, eval_set in evaluator.sets.items()}
    scored = sum(min(size, settings.max_samples or size) for size in sizes.values())
    return sizes, seconds * scored / max(sum(min(size, tried) for size in sizes.values()), 1)


def _save_and_reload(task: Task, setup: Setup, ranks: Ranks) -> checkpoints.Checkpoint:
    parent, name = task.run_dir / CHECKPOINTS, setup.feeds.timeline.checkpoint_name(_STEPS)
    setup.saver.save(name, capture(setup.prepared, {}, {}), None)
    setup.saver.wait()
    checkpoint = ranks.on_main(partial(checkpoints.verify, parent / name))
    ranks.everywhere(lambda: restore(checkpoint, checkpoint.read(type(task), with_state=True).state, setup.prepared))
    on_cpu = copy.copy(task)  # as eval and infer will load it, without taking the device's memory twice
    on_cpu.device = torch.device("cpu")
    ranks.on_main(lambda: bool(Predictor(on_cpu, checkpoint)))
    return checkpoint


def _size(count: float) -> str:
    return tqdm.format_sizeof(count, "B")


def _peak_memory(device: torch.device) -> str:
    if sys.platform == "win32":
        resident = psutil.Process().memory_info().peak_wset
    else:
        import resource

        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    on_device = f", {_size(torch.cuda.max_memory_allocated(device))} on {device}" if device.type == "cuda" else ""
    return f"{_size(resident)} in the main process{on_device}"
