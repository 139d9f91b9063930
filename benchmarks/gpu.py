"""What this GPU makes of Stepkeel: the doctor's checks, then each recipe's published network beside a plain loop.

python -m benchmarks.gpu [RECIPE ...] [--size full|toy] [--no_doctor]

It needs no download and no data, and ends within eight minutes. Without a GPU the networks are toys. Both loops step
the same model and optimizer on the same batches, already read, in the same precision and with the same kernels.
"""

import argparse
import json
import logging
import multiprocessing
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import closing
from itertools import count, islice
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

import engines
from benchmarks.gpu_cases import CASES
from engines.commands.doctor import examine
from engines.commands.doctor.trials import Lab
from engines.errors import causes, describe
from engines.runtime.batches import to_device
from engines.runtime.devices import default_device
from engines.runtime.signals import exit_with_parent
from engines.train.objectives import micro_batches, routes, total_alone
from engines.train.setup import set_up

SECONDS_IN_ALL, SECONDS_FOR_A_TRIAL, SECONDS_TIMED = 450, 40, 5
ROUND = 2  # steps; deform's contrastive objective runs in every second one
COMMON = ("train.num_workers=0", "train.max_steps=100000", "eval.sets=[]", "checkpoint.best_metric=null")
HEADINGS = (
    *("Preset", "Parameters", "Batch", "Precision", "Samples/s", "Plain loop's", "Ratio"),
    *("Peak GB", "Plain loop's", "Host waits a step", "Plain loop's", "Samples/s that one worker reads"),
)


def plain_step(task, setup):
    """What a user would write by hand, with no guard, no seeding and no log."""
    prepared, device = setup.prepared, task.device
    model, optimizers = prepared.model, prepared.optimizers
    found = routes(task.objectives(), list(setup.feeds.readers), optimizers)

    def step(number, loaded):
        for objective, streams, names in found:
            if number % objective.every:
                continue
            model.zero_grad()
            items = micro_batches(objective, streams, loaded)
            for item in items:
                with torch.autocast(device.type, torch.bfloat16, prepared.forward.precision == "bf16"):
                    batch, place = to_device(item.batch, device), engines.Step(number, 0, 100000, {})
                    loss = total_alone(objective, model, batch, place) / len(items)
                if loss.requires_grad:
                    loss.backward()
            if limit := objective.clip_norm or task.config.train.clip_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
            for name in names:
                optimizers[name].step()

    return step


def timed(step, steps_read, device, seconds):
    """Steps a second, peak GB and host waits a step. The last two are known on CUDA alone."""
    numbers, is_cuda = count(), device.type == "cuda"

    def take_round():
        for loaded in steps_read:
            step(next(numbers), loaded)

    def clock():
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    take_round()  # cuDNN tunes, and the optimizer makes its state
    peak = waits = None
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            take_round()
            torch.cuda.set_sync_debug_mode("default")
        peak = torch.cuda.max_memory_allocated() / 1e9
        waits = sum("called a synchronizing" in str(warning.message) for warning in caught) / ROUND
    started, rounds = clock(), 0
    while not rounds or time.perf_counter() - started < seconds:
        take_round()
        rounds += 1
    return rounds * ROUND / (clock() - started), peak, waits


def measure(case, folder, is_toy):
    """The table's row, less its first cell."""
    fitting = ["train.micro_batch_size=auto"] if default_device().type != "cpu" else ["train.micro_batch_size=null"]
    overrides = [*COMMON, *fitting, *case.inputs(folder, is_toy), *case.toy.split() * is_toy]
    ranks, task = engines.Engine(case.preset, overrides=overrides, run_dir=folder / "run").start()
    task.run_dir.mkdir()
    setup = set_up(task, ranks, None)
    with closing(setup.feeds) as feeds:
        steps_read = list(islice(feeds.steps(ranks, 0, False), ROUND))
        if failures := [
            item.failure for each in steps_read for items in each.values() for item in items if item.failure
        ]:
            raise RuntimeError(failures[0])
        with threadpool_limits(1):  # as in a worker
            started = time.perf_counter()
            feeds.first_micro_batches()
            read = feeds.micro_batch_size / (time.perf_counter() - started)

    seconds = 0 if is_toy else SECONDS_TIMED
    ours = timed(setup.updater.step, steps_read, task.device, seconds)
    with setup.prepared.fast_kernels():
        plain = timed(plain_step(task, setup), steps_read, task.device, seconds)
    parameters = sum(parameter.numel() for parameter in setup.prepared.model.parameters())
    batch, precision = feeds.batch_size, setup.prepared.forward.precision
    figures = (ours[0] * batch, plain[0] * batch, ours[0] / plain[0], ours[1], plain[1], ours[2], plain[2], read)
    return [
        f"{parameters:,}",
        f"{batch}" if feeds.micro_batch_size == batch else f"{batch}, by {feeds.micro_batch_size}",
        "fp32" if precision == "no" else precision,
        *("-" if figure is None else f"{figure:,.{0 if figure >= 100 else 2}f}" for figure in figures),
    ]


def write_row(recipe, folder, is_toy):
    exit_with_parent()
    logging.disable(logging.WARNING)
    try:
        row = measure(CASES[recipe], folder, is_toy)
    except Exception as error:
        if missing := [cause.name for cause in causes(error) if isinstance(cause, ModuleNotFoundError)]:
            row = [f"skipped: no {missing[0]}, from the extra `{recipe}`"]
        else:
            traceback.print_exc()
            row = [f"FAILED: {describe(error).splitlines()[0][:200]}"]
    (folder / "row.json").write_text(json.dumps(row))


def row_of(recipe, folder, is_toy, timeout, context):
    """From a process of its own, which starts with the device empty and may crash or hang."""
    folder.mkdir()
    process = context.Process(target=write_row, args=(recipe, folder, is_toy))
    process.start()
    process.join(timeout)
    failure = f"no answer in {timeout:.0f} s" if process.is_alive() else f"the process ended with {process.exitcode}"
    process.kill()
    process.join()
    return json.loads((folder / "row.json").read_text()) if (folder / "row.json").exists() else [f"FAILED: {failure}"]


def main(arguments=None):
    deadline = time.monotonic() + SECONDS_IN_ALL
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"default: {', '.join(CASES)}")
    parser.add_argument("--size", choices=["full", "toy"], help="default: full on a GPU, else toy")
    parser.add_argument("--no_doctor", action="store_true")
    options = parser.parse_args(arguments)
    if unknown := set(options.recipes) - set(CASES):
        parser.error(f"there is no recipe '{min(unknown)}'; choose from {', '.join(CASES)}")
    device, recipes = default_device(), list(dict.fromkeys(options.recipes or CASES))
    is_toy = options.size == "toy" if options.size else device.type == "cpu"
    start_method = "forkserver" if device.type == "cpu" and sys.platform == "linux" else "spawn"
    context, rows = multiprocessing.get_context(start_method), []
    with tempfile.TemporaryDirectory(prefix="stepkeel-gpu-") as folder:
        is_unwell = not options.no_doctor and examine(Lab(Path(folder), SECONDS_FOR_A_TRIAL, start_method=start_method))
        for done, recipe in enumerate(recipes):
            print(f"Measuring {recipe} ...", flush=True)
            left, waiting = max(deadline - time.monotonic(), 0), len(recipes) - done
            timeout = min(left, 2 * left / waiting)  # most need far less than their share
            rows.append([CASES[recipe].preset, *row_of(recipe, Path(folder, recipe), is_toy, timeout, context)])
    name = torch.cuda.get_device_name() if device.type == "cuda" else device.type
    print(f"\n{'Toy' if is_toy else 'Published'} sizes on {name}, torch {torch.__version__}\n")
    for cells in (HEADINGS, ["---"] * len(HEADINGS), *rows):
        print(f"| {' | '.join(cells)} |")
    return int(is_unwell or any(row[1].startswith("FAILED") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
