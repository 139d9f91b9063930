"""Distributed evaluation in which every sample counts exactly once."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from engines.errors import Interrupted, UserError, describe, did_you_mean
from engines.eval_func import EvalFunc, Totals
from engines.runtime.batches import Loaded, to_device
from engines.runtime.forward import Forward
from engines.runtime.loaders import Loader
from engines.runtime.progress import Progress
from engines.runtime.ranks import Ranks, shared
from engines.runtime.seeding import derive_seed, seed_all, seed_host
from engines.runtime.signals import StopRequest
from engines.runtime.storage import jsonable, remove_folder, staging_for, write_text, writing
from engines.saving.scoreboard import METRICS
from engines.streams import sample_name
from engines.task import EvalSet, Task
from engines.use import totals

Results = dict[str, dict[str, Any]]  # set name -> the content of its metrics.json


class _Request(NamedTuple):
    number: int
    indices: Sequence[int]  # empty when the rank sits this round out
    counted: bool


@dataclass(frozen=True)
class _Rounds:
    """A batch sampler that gives each rank one request per round. Batches are the same on any process count."""

    size: int
    scored: int  # samples, spread evenly over the set, so that a limit on a sorted set still sees every class
    per_batch: int  # not `batch_size`, which Accelerate would take for the length of each request list
    ranks: int
    working_ranks: int
    lockstep: bool  # forwards are collective, so a rank with nothing left repeats the first batch, uncounted

    def __len__(self) -> int:
        return math.ceil(self.scored / self.per_batch / self.working_ranks) * self.ranks

    def __iter__(self) -> Iterator[list[_Request]]:
        for place in range(len(self)):
            round_number, rank = divmod(place, self.ranks)
            number = round_number * self.working_ranks + rank
            indices = self._indices(number) if rank < self.working_ranks else []
            yield [_Request(number, indices or (self._indices(0) if self.lockstep else []), bool(indices))]

    def _indices(self, number: int) -> list[int]:
        turns = range(number * self.per_batch, min((number + 1) * self.per_batch, self.scored))
        return [turn * self.size // self.scored for turn in turns]


def _read(name: str, eval_set: EvalSet, seed: int, request: _Request) -> Loaded:
    samples = []
    for index in request.indices:
        try:
            seed_host(derive_seed(seed, "eval sample", name, index))
            samples.append(eval_set.dataset[index])
        except Exception as error:
            sample = sample_name(eval_set.dataset, index)
            return Loaded(request, failure=f"Cannot read {sample} of the evaluation set '{name}': {describe(error)}")
    return Loaded(request, eval_set.collate(samples) if samples else None)


class _PlainFunc(EvalFunc[Task]):
    def __init__(self, func: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._func = func

    def score(self, model: Any, batch: Any, indices: Sequence[int]) -> Totals:
        return self._func(model, batch)


class InTraining(Protocol):
    sharded: bool


class Evaluator:
    """A task's evaluation sets, each routed to its eval func. Every method is collective."""

    def __init__(self, task: Task, ranks: Ranks, default_batch_size: int, learner: InTraining | None = None) -> None:
        """`learner` is the model in training, if that is what will be evaluated."""
        self._task, self._ranks = task, ranks
        config = task.config.eval

        def eval_sets() -> Mapping[str, EvalSet]:
            seed_host(derive_seed(task.config.seed, "data"))  # as for streams(), so that a random split agrees
            return task.eval_sets()

        offered = ranks.main_first(eval_sets) if config.sets != [] else {}
        for name in config.sets or []:
            if name not in offered:
                raise UserError(f"eval.sets: the task has no set '{name}'. {did_you_mean(name, offered)}")
        usual = [name for name, eval_set in offered.items() if eval_set.in_training or learner is None]
        self.sets = {name: offered[name] for name in (usual if config.sets is None else config.sets)}
        self._funcs = {name: self._route(name, eval_set) for name, eval_set in self.sets.items()}
        self._rounds, self._loaders = {}, {}
        workers = task.config.train.num_workers if config.num_workers is None else config.num_workers
        for name, eval_set in self.sets.items():
            size = len(eval_set.dataset)
            self._rounds[name] = rounds = _Rounds(
                size=size,
                scored=min(size, config.max_samples or size),
                per_batch=config.batch_size or default_batch_size,
                ranks=ranks.count,
                working_ranks=ranks.count if config.distributed else 1,
                lockstep=learner is not None and learner.sharded,
            )
            read = partial(_read, name, eval_set, task.config.seed)
            self._loaders[name] = Loader.prepared(ranks, read, rounds, workers, task.config.train.prefetch)

    def _route(self, name: str, eval_set: EvalSet) -> Any:
        maps = self._task.eval_func_maps
        if not name or name.startswith(".") or Path(name).name != name:
            raise UserError(f"The evaluation set name '{name}' cannot be a folder's name. Use letters, digits and '_'.")
        if not hasattr(eval_set.dataset, "__len__") or len(eval_set.dataset) == 0:
            raise UserError(
                f"The evaluation set '{name}' is empty, or has no length. Check its data, or set eval.sets."
            )
        key = name if name in maps else eval_set.kind or name
        if key not in maps:
            raise UserError(
                f"{type(self._task).__name__}.eval_func_maps has no entry '{key}'. {did_you_mean(key, maps)}"
            )
        return maps[key] if isinstance(maps[key], type) else partial(_PlainFunc, maps[key])

    def run(self, forward: Forward, output_dir: Path, stop: StopRequest) -> Results:
        """Write `output_dir/<set>/` for each set. Each appears whole, in place of an earlier one."""
        results = {}
        for name in self.sets:
            folder = output_dir / name
            self._ranks.on_main(partial(_stage, folder))
            func = self._funcs[name](self._task, name, staging_for(folder))
            with torch.no_grad():
                parts = self._ranks.gather(self._score(name, func, forward, stop))
            results[name] = self._ranks.on_main(partial(self._summarise, func, parts, folder))
        return results

    def close(self) -> None:
        for loader in self._loaders.values():
            loader.close()

    def _score(self, name: str, func: EvalFunc[Task], forward: Forward, stop: StopRequest) -> dict[str, Any]:
        ranks, rounds = self._ranks, self._rounds[name]
        own: dict[str, Any] = {}
        with Progress(f"eval {name}", "batch", len(rounds) // ranks.count, shown=ranks.is_main) as progress:
            for item in self._loaders[name]:
                # Agreeing before each forward lets a sharded model's ranks all stay out of it.
                if any(ranks.sum([stop.signal_number, item.failure is not None])):
                    signals, failures = zip(*ranks.gather((stop.signal_number, item.failure)), strict=True)
                    if any(signals):
                        raise shared(Interrupted(max(signals), "Run the same command again to continue."))
                    raise shared(UserError(next(filter(None, failures))))
                if item.request.counted:
                    own = totals.merge(own, totals.from_batch(self._forward(func, forward, item), item.request.number))
                elif item.request.indices:
                    with tempfile.TemporaryDirectory() as discarded:
                        self._forward(self._funcs[name](self._task, name, Path(discarded)), forward, item)
                progress.advance()
        return own

    def _forward(self, func: EvalFunc[Task], forward: Forward, item: Loaded) -> Totals:
        device, indices = self._ranks.device, item.request.indices
        seed_all(derive_seed(self._task.config.seed, "eval forward", func.set_name, indices[0]), device)
        return forward(lambda model: func.score(model, to_device(item.batch, device), indices))

    def _summarise(self, func: EvalFunc[Task], parts: list[dict[str, Any]], folder: Path) -> dict[str, Any]:
        count = self._rounds[func.set_name].scored
        metrics = jsonable(
            {"num_samples": count, **func.summarise(totals.finished(reduce(totals.merge, parts)), count)}
        )
        with writing(folder):
            write_text(func.output_dir / METRICS, json.dumps(metrics, indent=1, ensure_ascii=False) + "\n")
            remove_folder(folder)
            func.output_dir.rename(folder)
        return metrics


def _stage(folder: Path) -> None:
    if folder.is_file() or (folder.exists() and any(folder.iterdir()) and not _holds_results(folder)):
        raise UserError(
            f"{folder} holds other files than evaluation results, and would be replaced. Choose another --output_dir."
        )
    with writing(folder):
        shutil.rmtree(staging_for(folder), ignore_errors=True)
        staging_for(folder).mkdir(parents=True)


def _holds_results(folder: Path) -> bool:
    return (folder / METRICS).is_file() and b'"num_samples"' in (folder / METRICS).read_bytes()
