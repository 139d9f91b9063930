"""`stepkeel replay`: run one training step again, and name the samples and the operation at fault.

Randomness is derived, so training from the checkpoint before the step arrives at the same weights and the same batch.
"""

import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engines.engine import Engine
from engines.errors import UserError
from engines.feeding.plan import Slot
from engines.feeding.reading import SampleReader
from engines.main import Parser
from engines.objective import Objective, Step
from engines.runtime.batches import Loaded, to_device
from engines.runtime.seeding import derive_seed, seed_all
from engines.runtime.storage import read_json_lines
from engines.saving import checkpoints
from engines.saving.changes import config_to_resume, launch_of
from engines.saving.checkpoints import CHECKPOINTS
from engines.saving.run_folder import EVENTS
from engines.saving.scoreboard import Scoreboard
from engines.task import Task
from engines.train.objectives import total_alone
from engines.train.setup import Setup, set_up

_LIBRARY_FOLDERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent))


class _Watch(TorchDispatchMode):
    """Notes the first operation that returns a NaN and the first that returns an infinity (which a mask may, too)."""

    def __init__(self) -> None:
        super().__init__()
        self.first: dict[str, str] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for kind, test in (("NaN", torch.isnan), ("infinity", torch.isinf)):
            if kind not in self.first and "empty" not in str(func) and _any(test, result):
                frames = [
                    frame for frame in traceback.extract_stack() if not frame.filename.startswith(_LIBRARY_FOLDERS)
                ]
                place = f"{frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}"
                is_in_place = func._schema.is_mutable
                verb = "was given" if not is_in_place and _any(test, args) else "returned"
                self.first[kind] = f"{func} {verb} the first {kind}, at {place}"
        return result


def _any(test: Any, values: Any) -> bool:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
    return any(bool(test(tensor).any()) for tensor in tensors)


@contextmanager
def _anomaly_detection() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught, torch.autograd.set_detect_anomaly(True):
        warnings.simplefilter("always")
        yield caught


def _diagnose(task: Task, setup: Setup, objective: Objective, item: Loaded, step: Step) -> str | None:
    """What is not finite in this micro-batch's forward and backward, if anything."""
    watch = _Watch()

    def loss(model: Any) -> Any:
        with watch:
            return total_alone(objective, model, to_device(item.batch, task.device), step)

    seed_all(derive_seed(task.config.seed, "forward", step.number, objective.name, item.request.number), task.device)
    setup.prepared.model.zero_grad()
    with _anomaly_detection() as caught:
        total = setup.prepared.forward(loss)
        if not total.isfinite():
            return f"forward: {watch.first.get('NaN') or watch.first.get('infinity')}"
        try:
            if total.requires_grad:
                total.backward()
        except RuntimeError as error:
            if "returned nan" not in str(error):
                raise
            origin = str(caught[-1].message).split("(Triggered")[0].strip().splitlines()[-2:] if caught else []
            return f"backward: {error} Its forward was at {' '.join(line.strip() for line in origin)}"
    broken = [
        name
        for name, p in setup.prepared.model.named_parameters()
        if p.grad is not None and not p.grad.to_dense().isfinite().all()
    ]
    return f"backward: the gradient of {broken[0]} is infinite" if broken else None


def _culprits(task: Task, setup: Setup, objective: Objective, stream: str, slot: Slot, step: Step) -> list[str]:
    """The samples that also fail alone; all of them when none does, or when they cannot be run alone."""
    reader = setup.feeds.readers[stream]
    names, alone = reader.sample_names(slot), []
    if isinstance(reader, SampleReader) and len(names) > 1 and isinstance(objective.stream, str | None):
        for position, name in enumerate(names, start=slot.start):
            item = reader(slot._replace(start=position, stop=position + 1))
            try:
                alone += [name] if _diagnose(task, setup, objective, item, step._replace(shared={})) else []
            except (KeyError, ValueError):  # it needs an earlier objective's notes, or batch norm needs company
                return names
    return alone or names


def _replay(task: Task, setup: Setup, number: int, loaded: dict[str, list[Loaded]]) -> list[str]:
    """Run the step as training does, with each objective examined just before its update."""
    findings = []

    def examine(objective: Objective, stream: str, work: list[tuple[Loaded, Step]]) -> None:
        state = {name: buffer.clone() for name, buffer in setup.prepared.model.named_buffers()}
        for item, step in work:
            if fault := _diagnose(task, setup, objective, item, step._replace(shared=dict(step.shared))):
                samples = _culprits(task, setup, objective, stream, item.request, step)
                findings.append(
                    f"Objective '{objective.name}', micro-batch {item.request.number}, {fault}\n"
                    f"Samples at fault: {', '.join(samples)}"
                )
        setup.prepared.model.load_state_dict(state, strict=False)

    setup.updater.step(number, loaded, before_update=examine)
    return findings


def main(arguments: Sequence[str]) -> int:
    parser = Parser("stepkeel replay", "Run one training step again. Exits 1 if a value in it is not finite.")
    parser.add_argument("--run_dir", required=True, type=Path, metavar="DIR")
    parser.add_argument("--step", required=True, type=int, help="as the log names it, counting from 1")
    parser.add_argument("--config", metavar="FILE", help="needed for a task that is not built in")
    parser.add_argument("overrides", nargs="*", metavar="dotted.key=value", help="such as a moved task.root")
    options = parser.parse(arguments)
    if not (options.run_dir / CHECKPOINTS).is_dir():
        raise UserError(f"--run_dir: {options.run_dir} is not a run folder.")

    config = config_to_resume(launch_of(options.config, options.overrides), options.run_dir)
    saved = checkpoints.by_step(options.run_dir / CHECKPOINTS)
    earlier = [folder for step, folder in saved.items() if step < options.step]
    checkpoint = checkpoints.verify(earlier[-1]) if earlier else None
    if not checkpoint:  # the run's first launch fixed it
        launches = [event for event in read_json_lines(options.run_dir / EVENTS) if event["event"] == "running"]
        config.train.micro_batch_size = launches[-1]["micro_batch_size"] if launches else None
    config.train = replace(config.train, compile=False, sharded=False)
    ranks, task = Engine(config, run_dir=options.run_dir, single_process=True).start()
    setup = set_up(task, ranks, checkpoint)
    if not 1 <= options.step <= setup.feeds.timeline.total_steps:
        raise UserError(f"--step is {options.step}, but the run has steps 1 to {setup.feeds.timeline.total_steps}.")

    print(f"Replaying from step {setup.step} to step {options.step}.")
    scores, cadence = Scoreboard(options.run_dir, config.checkpoint).scores, config.eval
    with closing(setup.feeds):
        for number, loaded in enumerate(setup.feeds.steps(ranks, setup.step, lockstep=False), start=setup.step):
            if failure := next((item.failure for items in loaded.values() for item in items if item.failure), None):
                raise UserError(failure)
            if number in scores and setup.feeds.timeline.is_due(number, cadence.every_steps, cadence.every_epochs):
                setup.updater.end_evaluation(scores[number])
            if number + 1 == options.step:
                findings = _replay(task, setup, number, loaded)
                break
            setup.updater.step(number, loaded)
    print("\n".join(findings) or f"Every loss and gradient of step {options.step} is finite.")
    return int(bool(findings))
