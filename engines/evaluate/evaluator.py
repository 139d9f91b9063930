"""Distributed evaluation in which every sample counts exactly once."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, Protocol

import torch

from engines.errors import Interrupted, RunFailed, UserError, did_you_mean, is_out_of_memory
from engines.eval_func import EvalFunc, Totals
from engines.evaluate import sum_check, totals
from engines.evaluate.batches import Request, Rounds, SetReader
from engines.files import remove, staging_path
from engines.runtime.batches import Loaded, to_device
from engines.runtime.forward import Forward
from engines.runtime.loaders import Loader
from engines.runtime.progress import Progress
from engines.runtime.ranks import Ranks, shared
from engines.runtime.seeding import derive_seed, host_generator_states, seed_all, seed_host
from engines.runtime.signals import StopRequest
from engines.runtime.storage import jsonable, write_text, writing
from engines.saving.scoreboard import METRICS, scalars, write_scores
from engines.task import EvalSet, Task

Results = dict[str, dict[str, Any]]  # set name -> the content of its metrics.json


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

    def __init__(
        self,
        task: Task,
        ranks: Ranks,
        default_batch_size: int,
        prepared: InTraining | None = None,
        max_samples: int | None = None,
    ) -> None:
        """`prepared` is the model in training, if that is what will be evaluated."""
        self._task, self._ranks, self._is_in_training = task, ranks, prepared is not None
        config = task.config.eval

        def eval_sets() -> Mapping[str, EvalSet]:
            seed_host(derive_seed(task.config.seed, "data"))  # as for streams(), so that a random split agrees
            return task.eval_sets()

        offered = ranks.main_first(eval_sets) if config.sets != [] else {}
        for name in config.sets or []:
            if name not in offered:
                raise UserError(f"eval.sets: the task has no set '{name}'. {did_you_mean(name, offered)}")
        usual = [name for name, eval_set in offered.items() if eval_set.in_training or prepared is None]
        self.sets = {name: offered[name] for name in (usual if config.sets is None else config.sets)}
        self._funcs = {name: self._route(name, eval_set) for name, eval_set in self.sets.items()}
        self._rounds, self._readers = {}, {}
        self._loaders: dict[str, Loader] = {}
        self._checked: dict[str, set[str]] = {name: set() for name in self.sets}  # totals found to be sums
        self._noisy: set[str] = set()  # sets whose func draws from Python's or NumPy's generator
        self._workers = task.config.train.num_workers if config.num_workers is None else config.num_workers
        for name, eval_set in self.sets.items():
            size = len(eval_set.dataset)
            self._rounds[name] = Rounds(
                size=size,
                scored=min(size, max_samples or config.max_samples or size),
                per_batch=config.batch_size or default_batch_size,
                ranks=ranks.count,
                working_ranks=ranks.count if config.distributed else 1,
                lockstep=prepared is not None and prepared.sharded,
            )
            self._readers[name] = SetReader(name, eval_set, task.config.seed)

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
        self.check_funcs(forward)
        for name in self.sets:
            folder = output_dir / name
            self._ranks.on_main(partial(_stage, folder))
            func = self._funcs[name](self._task, name, staging_path(folder))
            parts, telling = zip(*self._ranks.gather(self._score(name, func, forward, stop)), strict=True)
            results[name], averaged = self._ranks.on_main(partial(self._summarise, func, parts))
            firsts = {key: min(found) for key in averaged if (found := [own[key] for own in telling if key in own])}
            self._require_sums(name, forward, firsts)
            self._ranks.on_main(partial(_publish, results[name], folder))
        if self._is_in_training and results:
            with writing(output_dir):
                self._ranks.on_main(partial(write_scores, output_dir, scalars(results)))
        return results

    def check_funcs(self, forward: Forward) -> None:
        """Refuse batch means now, where a first batch shows them, rather than after hours of training."""
        for name, func in self._funcs.items():
            if name in self._loaders:
                continue
            indices = self._rounds[name].batch(0)
            if len(indices) > 1 and getattr(func, "summarise", EvalFunc.summarise) is EvalFunc.summarise:
                found = self._probe(name, forward, indices)
                if name in self._noisy:  # the probe cannot tell, but over one sample a mean is the sum
                    self._rounds[name] = replace(self._rounds[name], per_batch=1)
                self._require_sums(name, forward, dict.fromkeys(found, 0))
            prefetch = self._task.config.train.prefetch
            self._loaders[name] = Loader.prepared(
                self._ranks, self._readers[name], self._rounds[name], self._workers, prefetch
            )

    def close(self) -> None:
        for loader in self._loaders.values():
            loader.close()

    def _score(
        self, name: str, func: EvalFunc[Task], forward: Forward, stop: StopRequest
    ) -> tuple[dict[str, Any], dict[str, int]]:
        """This rank's totals, and for each the number of the first batch that could show it to be a mean."""
        ranks, rounds = self._ranks, self._rounds[name]
        own: dict[str, Any] = {}
        telling: dict[str, int] = {}
        with Progress(f"eval {name}", "batch", len(rounds) // ranks.count, shown=ranks.is_main) as progress:
            for item in self._loaders[name]:
                # Agreeing before each forward lets a sharded model's ranks all stay out of it.
                if any(ranks.sum([stop.signal_number, item.failure is not None])):
                    kind = UserError if item.is_data_at_fault else RunFailed
                    own_failure = kind(item.failure) if item.failure else None
                    signals, failures = zip(*ranks.gather((stop.signal_number, own_failure)), strict=True)
                    if any(signals):
                        raise shared(Interrupted(max(signals), "Run the same command again to continue."))
                    raise shared(next(filter(None, failures)))
                if item.request.counted:
                    self._seed(name, item)
                    scored = self._forward(func, forward, item)
                    if len(item.request.indices) > 1:
                        untold = {key: value for key, value in scored.items() if key not in telling}
                        telling |= dict.fromkeys(sum_check.sizes(untold), item.request.number)
                    own = totals.merge(own, scored)
                elif item.request.indices:
                    self._seed(name, item)
                    self._uncounted(name, forward, item)
                progress.advance()
        return own, telling

    def _seed(self, name: str, item: Loaded) -> None:
        seed_all(derive_seed(self._task.config.seed, "eval forward", name, item.request.indices[0]), self._ranks.device)

    @torch.no_grad()
    def _forward(self, func: EvalFunc[Task], forward: Forward, item: Loaded) -> dict[str, Any]:
        device, indices = self._ranks.device, item.request.indices
        try:
            scored = forward(lambda model: func.score(model, to_device(item.batch, device), indices))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise RunFailed(
                f"Ran out of memory while scoring {len(indices)} sample(s) of the evaluation set '{func.set_name}'. "
                "Lower eval.batch_size or free some memory, and run again."
            ) from error
        return totals.from_batch(scored, item.request.number)

    def _uncounted(self, name: str, forward: Forward, item: Loaded) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as discarded:
            return self._forward(self._funcs[name](self._task, name, Path(discarded)), forward, item)

    def _summarise(self, func: EvalFunc[Task], parts: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], list[str]]:
        """The metrics, and the totals that they take for sums over samples."""
        count, merged = self._rounds[func.set_name].scored, totals.finished(reduce(totals.merge, parts))
        metrics = jsonable({"num_samples": count, **func.summarise(merged, count)})
        return metrics, sum_check.averaged(merged, metrics, count)

    def _require_sums(self, name: str, forward: Forward, batch_numbers: Mapping[str, int]) -> None:
        """Try each of these totals on its batch, once in a launch."""
        due = {key: number for key, number in batch_numbers.items() if key not in self._checked[name]}
        self._checked[name] |= due.keys()
        for number in sorted(set(due.values())):
            keys = [key for key in due if due[key] == number]
            probe = partial(self._probe, name, forward)
            if means := sum_check.batch_means(probe, self._rounds[name].batch(number), keys):
                raise shared(
                    UserError(
                        f"The eval func of the set '{name}' returns {', '.join(map(repr, means))} as a mean over the "
                        "batch, and dividing that by the number of samples would give a wrong score. Return the sum "
                        "over the batch: use reduction='sum', or multiply the mean by the batch's length. For a metric "
                        "that is no mean of samples (RMSE, F1), return its sums from an EvalFunc and write summarise()."
                    )
                )

    def _probe(self, name: str, forward: Forward, indices: Sequence[int]) -> dict[str, float]:
        """Every rank runs it, as a sharded model needs, and the main one's answer holds."""
        found, drew = {}, False
        with suppress(Exception):  # a func may reject a sample that comes twice; any other fault shows when it counts
            item = self._readers[name](Request(0, indices, False))
            if item.failure is None:
                seed_all(derive_seed(self._task.config.seed, "eval probe"), self._ranks.device)
                before = host_generator_states()
                with sum_check.ConstantNoise():
                    found = sum_check.sizes(self._uncounted(name, forward, item))
                drew = host_generator_states() != before
        found, drew = self._ranks.gather((found, drew))[0]
        self._noisy |= {name} if drew else set()
        return {} if drew else found


def _publish(metrics: Mapping[str, Any], folder: Path) -> None:
    with writing(folder):
        write_text(staging_path(folder) / METRICS, json.dumps(metrics, indent=1, ensure_ascii=False) + "\n")
        remove(folder)
        staging_path(folder).rename(folder)


def _stage(folder: Path) -> None:
    if folder.is_file() or (folder.exists() and any(folder.iterdir()) and not _holds_results(folder)):
        raise UserError(
            f"{folder} holds other files than evaluation results, and would be replaced. Choose another --output_dir."
        )
    with writing(folder):
        shutil.rmtree(staging_path(folder), ignore_errors=True)
        staging_path(folder).mkdir(parents=True)


def _holds_results(folder: Path) -> bool:
    return (folder / METRICS).is_file() and b'"num_samples"' in (folder / METRICS).read_bytes()
