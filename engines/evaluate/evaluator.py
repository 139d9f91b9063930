"""Distributed evaluation in which every sample counts exactly once."""

import json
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
from engines.evaluate.metric_objects import MetricObjects
from engines.feeding.data_loaders import ListedSet, as_eval_set
from engines.files import Written, remove, staging_path
from engines.files.written import files_in
from engines.runtime.batches import Loaded, to_device
from engines.runtime.forward import Forward
from engines.runtime.loaders import Loader
from engines.runtime.progress import Progress
from engines.runtime.ranks import Ranks, shared
from engines.runtime.reads import recording_reads, state_of
from engines.runtime.seeding import derive_seed, host_generator_states, seed_all, seed_host
from engines.runtime.signals import StopRequest
from engines.runtime.storage import jsonable, write_text, writing
from engines.saving.run_folder import is_run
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


def chosen_sets(task: Task, ranks: Ranks, in_training: bool) -> dict[str, EvalSet]:
    """Collective. Those of the task's sets that `eval.sets` asks for."""

    def eval_sets() -> Mapping[str, EvalSet]:
        seed_host(derive_seed(task.config.seed, "data"))  # as for streams(), so that a random split agrees
        return {name: as_eval_set(name, given, task.config.seed) for name, given in task.eval_sets().items()}

    wanted = task.config.eval.sets
    offered = ranks.main_first(eval_sets) if wanted != [] else {}
    usual = [name for name, eval_set in offered.items() if eval_set.in_training or not in_training]
    for name in usual if wanted is None else wanted:
        if name not in offered:
            raise UserError(f"eval.sets: the task has no set '{name}'. {did_you_mean(name, offered)}")
        if not name or name.startswith(".") or Path(name).name != name:
            raise UserError(f"The evaluation set name '{name}' cannot be a folder's name. Use letters, digits and '_'.")
        if not hasattr(offered[name].dataset, "__len__") or len(offered[name].dataset) == 0:
            raise UserError(
                f"The evaluation set '{name}' is empty, or has no length. Check its data, or set eval.sets."
            )
    return {name: offered[name] for name in (usual if wanted is None else wanted)}


class Evaluator:
    """A task's evaluation sets, each routed to its eval func. Every method is collective."""

    def __init__(
        self,
        task: Task,
        sets: Mapping[str, EvalSet],
        ranks: Ranks,
        default_batch_size: int,
        prepared: InTraining | None = None,
        max_samples: int | None = None,
    ) -> None:
        """`prepared` is the model in training, if that is what will be evaluated."""
        self._task, self.sets, self._ranks, self._is_in_training = task, sets, ranks, prepared is not None
        config = task.config.eval
        self._funcs = {name: self._route(name, eval_set) for name, eval_set in self.sets.items()}
        self._rounds, self._readers = {}, {}
        self._loaders: dict[str, Loader] = {}
        self._checked: dict[str, set[str]] = {name: set() for name in self.sets}  # totals found to be sums
        self._shaped: set[str] = set()  # sets whose totals have been tried on another batch size
        self._noisy: set[str] = set()  # sets whose func draws from Python's or NumPy's generator
        self._workers = task.config.train.num_workers if config.num_workers is None else config.num_workers
        for name, eval_set in self.sets.items():
            own = eval_set if isinstance(eval_set, ListedSet) else ListedSet(None)
            indices, limit = own.indices or range(len(eval_set.dataset)), max_samples or config.max_samples
            self._rounds[name] = Rounds(
                indices=indices,
                scored=min(len(indices), limit or len(indices)),
                per_batch=config.batch_size or own.batch_size or default_batch_size,
                ranks=ranks.count,
                working_ranks=ranks.count if config.distributed else 1,
                lockstep=prepared is not None and prepared.sharded,
                listed=None if config.batch_size or limit else own.batches,
            )
            self._readers[name] = SetReader(name, eval_set, task.config.seed)

    def _route(self, name: str, eval_set: EvalSet) -> Any:
        maps = self._task.eval_func_maps
        key = name if name in maps else eval_set.kind or name
        if key not in maps:
            raise UserError(
                f"{type(self._task).__name__}.eval_func_maps has no entry '{key}'. {did_you_mean(key, maps)}"
            )
        return maps[key] if isinstance(maps[key], type) else partial(_PlainFunc, maps[key])

    def run(self, forward: Forward, output_dir: Path, stop: StopRequest) -> Results:
        """Write `output_dir/<set>/` for each set. Its `metrics.json` is there only with all its other files."""
        results = {}
        self._ranks.on_main(partial(self._make_room, output_dir))
        self.check_funcs(forward)
        for name in self.sets:
            folder = output_dir / name
            func = self._funcs[name](self._task, name, staging_path(folder))
            with self._metric_objects(func, forward) as metrics:
                before = self._kept_by(func)
                parts, telling = zip(*self._ranks.gather(self._score(name, func, forward, metrics, stop)), strict=True)
                split = {key for key, state in self._kept_by(func).items() if before.get(key) not in (None, state)}
                states, split_up = zip(*self._ranks.gather((metrics.states(), split)), strict=True)
                self._require_fixed_shapes(name, forward, parts[0])
                summarise = partial(self._summarise, func, parts, metrics.joined(states), set().union(*split_up))
                results[name], averaged = self._ranks.on_main(summarise)
            firsts = {key: min(found) for key in averaged if (found := [own[key] for own in telling if key in own])}
            self._require_sums(name, forward, firsts)
            self._ranks.on_main(partial(self._publish, results[name], folder))
        if self._is_in_training and results:
            with writing(output_dir):
                self._ranks.on_main(partial(write_scores, output_dir, scalars(results)))
        return results

    def _written(self, output_dir: Path) -> Written:
        return Written(output_dir, "results", self._task.overwrite)

    def _make_room(self, output_dir: Path) -> None:
        """Refuses, before any work, to replace what is not ours."""
        with writing(output_dir):
            written, is_usual = self._written(output_dir), output_dir == self._task.run_dir / "eval"
            if is_usual and not written.names() and is_run(self._task.run_dir) and any(output_dir.glob(f"*/{METRICS}")):
                written.adopt()
            for name in self.sets:
                in_the_way = [name] if (output_dir / name).is_file() else [f"{name}/{METRICS}", *written.names(name)]
                if not is_usual and not written.names(name):  # not a folder of results, but perhaps of the data
                    in_the_way += [f"{name}/{inner}" for inner in files_in(output_dir / name)]
                written.require_free(dict.fromkeys(in_the_way), "name another --output_dir, ")
            for name in self.sets:
                remove(staging_path(output_dir / name))
                staging_path(output_dir / name).mkdir(parents=True)

    def _publish(self, metrics: Mapping[str, Any], folder: Path) -> None:
        with writing(folder):
            write_text(staging_path(folder) / METRICS, json.dumps(metrics, indent=1, ensure_ascii=False) + "\n")
            written = self._written(folder.parent)
            if folder.is_file():
                written.clear(folder.name)
            written.publish(staging_path(folder), folder.name, last=METRICS)

    def check_funcs(self, forward: Forward) -> None:
        """Refuse batch means now, where a first batch shows them, rather than after hours of training."""
        for name, func in self._funcs.items():
            if name in self._loaders:
                continue
            indices = self._rounds[name].batch(0)
            if len(indices) > 1 and getattr(func, "summarise", EvalFunc.summarise) is EvalFunc.summarise:
                found = self._probe(name, forward, indices)
                if name in self._noisy:  # the probe cannot tell, but over one sample a mean is the sum
                    self._rounds[name] = replace(self._rounds[name], per_batch=1, listed=None)
                self._require_sums(name, forward, dict.fromkeys(found, 0))
            prefetch = self._task.config.train.prefetch
            self._loaders[name] = Loader.prepared(
                self._ranks,
                self._readers[name],
                self._rounds[name],
                max(self._workers, getattr(self.sets[name], "num_workers", 0)),
                prefetch,
            )

    def close(self) -> None:
        for loader in self._loaders.values():
            loader.close()

    def _score(
        self, name: str, func: EvalFunc[Task], forward: Forward, metrics: MetricObjects, stop: StopRequest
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
                    metrics.end_batch(item.request.number)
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
        return totals.from_batch(scored, item.request.number, indices)

    def _uncounted(self, name: str, forward: Forward, item: Loaded) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as discarded:
            func = self._funcs[name](self._task, name, Path(discarded))
            with self._metric_objects(func, forward):
                return self._forward(func, forward, item)

    def _metric_objects(self, func: EvalFunc[Task], forward: Forward) -> MetricObjects:
        near = {"class": dict(vars(type(func))), "globals": getattr(func.score, "__globals__", {})}
        return MetricObjects({"func": vars(func), "task": vars(self._task), "model": forward.model, **near})

    def _kept_by(self, func: EvalFunc[Task]) -> dict[str, Any]:
        """The state of its attributes, if other ranks have their own. Modules are metrics, or do not change."""
        owners = {"self": func, "self.task": self._task} if self._rounds[func.set_name].working_ranks > 1 else {}
        return {
            f"{prefix}.{name}": state_of(value, [func, self._task])
            for prefix, owner in owners.items()
            for name, value in vars(owner).items()
        }

    def _require_fixed_shapes(self, name: str, forward: Forward, own: Mapping[str, Any]) -> None:
        """Rows of samples would be added up across batches. A total that may be such is tried on another batch size."""
        first = self._rounds[name].batch(0)
        size, shapes = len(first), dict(totals.shapes(own))
        fits = [
            key
            for key, shape in shapes.items()
            if shape[0] == size or (size > 1 and (size in shape or shape[0] % size == 0))
        ]
        if fits and self._rounds[name].count > 1 and name not in self._shaped:
            self._shaped.add(name)
            other = dict(totals.shapes(self._tried(name, forward, first[:1] if size > 1 else first * 2)))
            for key in (
                key
                for key in self._ranks.gather([key for key in fits if other.get(key, shapes[key]) != shapes[key]])[0]
            ):
                message = (
                    f"The eval total '{key}' of the set '{name}' has rows for each sample. {totals.PER_SAMPLE_ADVICE}"
                )
                raise shared(UserError(message))

    def _summarise(
        self, func: EvalFunc[Task], parts: Sequence[dict[str, Any]], whole_metrics: Any, split: set[str]
    ) -> tuple[dict[str, Any], list[str]]:
        """The metrics, and the totals that they take for sums over samples. `split` attributes hold one rank's part."""
        count, merged = self._rounds[func.set_name].scored, totals.finished(reduce(totals.merge, parts))
        with whole_metrics, recording_reads(func) as own, recording_reads(self._task) as tasks:
            summary = func.summarise(merged, count)
        if partial_state := split & {*(f"self.{name}" for name in own), *(f"self.task.{name}" for name in tasks)}:
            raise UserError(
                f"score() changes {min(partial_state)} and summarise() reads it, but there it holds only one rank's "
                "samples. Return those values from score(), as sums, lists or PerSample."
            )
        metrics = jsonable({"num_samples": count, **summary})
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

    def _tried(self, name: str, forward: Forward, indices: Sequence[int]) -> dict[str, Any]:
        """Uncounted totals. Every rank runs it, as a sharded model needs."""
        with suppress(Exception):  # a func may reject a sample that comes twice; any other fault shows when it counts
            item = self._readers[name](Request(0, indices, False))
            if item.failure is None:
                seed_all(derive_seed(self._task.config.seed, "eval probe"), self._ranks.device)
                with sum_check.ConstantNoise():
                    return self._uncounted(name, forward, item)
        return {}

    def _probe(self, name: str, forward: Forward, indices: Sequence[int]) -> dict[str, float]:
        """The sizes of the main rank's totals, unless they hold noise."""
        found, after = sum_check.sizes(self._tried(name, forward, indices)), host_generator_states()
        seed_host(derive_seed(self._task.config.seed, "eval probe"))
        drew = bool(found) and host_generator_states() != after
        found, drew = self._ranks.gather((found, drew))[0]
        self._noisy |= {name} if drew else set()
        return {} if drew else found
