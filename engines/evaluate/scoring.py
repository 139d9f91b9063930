"""Scoring one evaluation set on all ranks, so that every sample counts exactly once."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch

from engines.errors import Interrupted, RunFailed, UserError, did_you_mean, is_out_of_memory
from engines.eval_func import EvalFunc, Totals
from engines.evaluate import sum_check, totals
from engines.evaluate.batches import Request, Rounds, SetReader
from engines.evaluate.metric_objects import MetricObjects
from engines.feeding.data_loaders import ListedSet
from engines.runtime.batches import Loaded, to_device
from engines.runtime.forward import Forward
from engines.runtime.loaders import Loader
from engines.runtime.progress import Progress
from engines.runtime.ranks import Ranks, shared
from engines.runtime.reads import recording_reads, state_of
from engines.runtime.seeding import derive_seed, host_generator_states, seed_all, seed_host
from engines.runtime.signals import StopRequest
from engines.runtime.storage import jsonable
from engines.task import EvalSet, Task


class _PlainFunc(EvalFunc[Task]):
    def __init__(self, func: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._func = func

    def score(self, model: Any, batch: Any, indices: Sequence[int]) -> Totals:
        return self._func(model, batch)


class SetScorer:
    """Every method is collective. With `lockstep`, forwards are too, so all ranks run the same number of them."""

    def __init__(
        self,
        task: Task,
        name: str,
        eval_set: EvalSet,
        ranks: Ranks,
        default_batch_size: int,
        lockstep: bool = False,
        max_samples: int | None = None,
    ) -> None:
        self._task, self._name, self._ranks, config, maps = task, name, ranks, task.config.eval, task.eval_func_maps
        key = name if name in maps else eval_set.kind or name
        if key not in maps:
            raise UserError(f"{type(task).__name__}.eval_func_maps has no entry '{key}'. {did_you_mean(key, maps)}")
        self._func: Any = maps[key] if isinstance(maps[key], type) else partial(_PlainFunc, maps[key])
        loader = eval_set if isinstance(eval_set, ListedSet) else ListedSet(None)
        indices, limit = loader.indices or range(len(eval_set.dataset)), max_samples or config.max_samples
        self._rounds = Rounds(
            indices=indices,
            scored=min(len(indices), limit or len(indices)),
            per_batch=config.batch_size or loader.batch_size or default_batch_size,
            ranks=ranks.count,
            working_ranks=ranks.count if config.distributed else 1,
            lockstep=lockstep,
            listed=None if config.batch_size or limit else loader.batches,
        )
        asked = (task.config.train.num_workers or 0) if loader is eval_set else task.num_workers  # as in training
        usual_workers = max(asked, loader.num_workers)
        self._workers = usual_workers if config.num_workers is None else config.num_workers
        self._start_worker = loader.start_worker
        self._reader = SetReader(name, eval_set, task.config.seed)
        self._loader: Loader | None = None
        self._known_sums: set[str] = set()
        self._has_fixed_shapes = False
        self._is_noisy = False  # whether the func draws from Python's or NumPy's generator

    def start(self, forward: Forward) -> Loader:
        """Once in a launch: try a plain func on the first batch, and open the loader."""
        if self._loader is None:
            first = self._rounds.batch(0)
            if len(first) > 1 and getattr(self._func, "summarise", EvalFunc.summarise) is EvalFunc.summarise:
                self._require_sums(forward, dict.fromkeys(self._probe(forward, first), 0))
                if self._is_noisy:  # the probe cannot tell, but over one sample a mean is the sum
                    self._rounds = replace(self._rounds, per_batch=1, listed=None)
            prefetch = self._task.config.train.prefetch
            self._loader = Loader.prepared(
                self._ranks, self._reader, self._rounds, self._workers, prefetch, self._start_worker
            )
        return self._loader

    def close(self) -> None:
        if self._loader:
            self._loader.close()

    def score(self, forward: Forward, output_dir: Path, stop: StopRequest) -> dict[str, Any]:
        """The set's metrics."""
        ranks, loader, func = self._ranks, self.start(forward), self._func(self._task, self._name, output_dir)
        with self._metric_objects(func, forward) as objects:
            before = self._kept_by(func)
            own, telling = self._own_totals(loader, func, forward, objects, stop)
            changed = {key for key, state in self._kept_by(func).items() if before.get(key) not in (None, state)}
            parts, tellings, states, changes = zip(
                *ranks.gather((own, telling, objects.states(), changed)), strict=True
            )
            self._require_fixed_shapes(forward, parts[0])
            metrics, averaged = ranks.on_main(
                partial(self._summarise, func, parts, objects.joined(states), set().union(*changes))
            )
        firsts = {key: min(found) for key in averaged if (found := [each[key] for each in tellings if key in each])}
        self._require_sums(forward, firsts)
        return metrics

    def _own_totals(
        self, loader: Loader, func: EvalFunc[Task], forward: Forward, objects: MetricObjects, stop: StopRequest
    ) -> tuple[dict[str, Any], dict[str, int]]:
        """This rank's totals, and for each the number of the first batch that could show it to be a mean."""
        ranks, seed = self._ranks, self._task.config.seed
        own: dict[str, Any] = {}
        telling: dict[str, int] = {}
        with Progress(f"eval {self._name}", "batch", len(self._rounds) // ranks.count, shown=ranks.is_main) as progress:
            for item in loader:
                self._agree_to_go_on(item, stop)
                if indices := item.request.indices:
                    seed_all(derive_seed(seed, "eval forward", self._name, indices[0]), ranks.device)
                if item.request.counted:
                    scored = self._forward(func, forward, item)
                    if len(indices) > 1:
                        untold = {key: value for key, value in scored.items() if key not in telling}
                        telling |= dict.fromkeys(sum_check.sizes(untold), item.request.number)
                    own = totals.merge(own, scored)
                    objects.end_batch(item.request.number)
                elif indices:
                    self._uncounted(forward, item)
                progress.advance()
        return own, telling

    def _agree_to_go_on(self, item: Loaded, stop: StopRequest) -> None:
        """Before each forward, so that a sharded model's ranks can all stay out of it."""
        if any(self._ranks.sum([stop.signal_number, item.failure is not None])):
            own_failure = (UserError if item.is_data_at_fault else RunFailed)(item.failure) if item.failure else None
            signals, failures = zip(*self._ranks.gather((stop.signal_number, own_failure)), strict=True)
            if any(signals):
                raise shared(Interrupted(max(signals), "Run the same command again to continue."))
            raise shared(next(filter(None, failures)))

    @torch.no_grad()
    def _forward(self, func: EvalFunc[Task], forward: Forward, item: Loaded) -> dict[str, Any]:
        device, indices = self._ranks.device, item.request.indices
        try:
            scored = forward(lambda model: func.score(model, to_device(item.batch, device), indices))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise RunFailed(
                f"Ran out of memory while scoring {len(indices)} sample(s) of the evaluation set '{self._name}'. "
                "Lower eval.batch_size or free some memory, and run again."
            ) from error
        return totals.from_batch({} if scored is None else scored, item.request.number, indices)

    def _summarise(
        self, func: EvalFunc[Task], parts: Sequence[dict[str, Any]], joined_metrics: Any, changed: Collection[str]
    ) -> tuple[dict[str, Any], list[str]]:
        """The metrics, and the totals that they take for sums over samples."""
        count, merged = self._rounds.scored, totals.finished(reduce(totals.merge, parts))
        with joined_metrics, recording_reads(func) as own, recording_reads(self._task) as tasks:
            summary = func.summarise(merged, count)
        if split := {*(f"self.{name}" for name in own), *(f"self.task.{name}" for name in tasks)}.intersection(changed):
            raise UserError(
                f"score() changes {min(split)} and summarise() reads it, but there it holds only one rank's samples. "
                "Return those values from score(), as sums, lists or PerSample."
            )
        if not merged and type(func).summarise is EvalFunc.summarise:
            raise UserError(
                f"The eval func of the set '{self._name}' returns nothing to score. To report a torchmetrics object, "
                "subclass EvalFunc, update it in score() and return its compute() from summarise()."
            )
        metrics = jsonable({"num_samples": count, **summary})
        return metrics, sum_check.averaged(merged, metrics, count)

    def _metric_objects(self, func: EvalFunc[Task], forward: Forward) -> MetricObjects:
        near = {"class": dict(vars(type(func))), "globals": getattr(func.score, "__globals__", {})}
        return MetricObjects({"func": vars(func), "task": vars(self._task), "model": forward.model, **near})

    def _kept_by(self, func: EvalFunc[Task]) -> dict[str, Any]:
        """The state of its attributes and the task's, if other ranks score with their own."""
        owners = {"self": func, "self.task": self._task} if self._rounds.working_ranks > 1 else {}
        return {
            f"{prefix}.{name}": state_of(value, [func, self._task])
            for prefix, owner in owners.items()
            for name, value in vars(owner).items()
        }

    # Calls that count for nothing, to see how the totals depend on the batch.

    def _require_fixed_shapes(self, forward: Forward, own: Mapping[str, Any]) -> None:
        """Samples' rows would be added up across batches. A total that may be such is tried on another batch size."""
        first, shapes = self._rounds.batch(0), dict(totals.shapes(own))
        size = len(first)
        suspects = [
            key
            for key, shape in shapes.items()
            if shape[0] == size or (size > 1 and (size in shape or shape[0] % size == 0))
        ]
        if suspects and self._rounds.count > 1 and not self._has_fixed_shapes:
            other = shapes | dict(totals.shapes(self._tried(forward, first[:1] if size > 1 else first * 2)))
            if rows := self._ranks.gather([key for key in suspects if other[key] != shapes[key]])[0]:
                problem = f"The eval total '{rows[0]}' of the set '{self._name}' has rows for each sample."
                raise shared(UserError(f"{problem} {totals.PER_SAMPLE_ADVICE}"))
            self._has_fixed_shapes = True

    def _require_sums(self, forward: Forward, batch_numbers: Mapping[str, int]) -> None:
        """Try each of these totals on its batch, once in a launch."""
        due = {key: number for key, number in batch_numbers.items() if key not in self._known_sums}
        self._known_sums |= due.keys()
        for number in sorted(set(due.values())):
            keys = [key for key in due if due[key] == number]
            if means := sum_check.batch_means(partial(self._probe, forward), self._rounds.batch(number), keys):
                message = (
                    f"The eval func of the set '{self._name}' returns {', '.join(map(repr, means))} as a mean over the "
                    "batch, and dividing that by the number of samples would give a wrong score. Return the sum over "
                    "the batch: use reduction='sum', or multiply the mean by the batch's length. For a metric that is "
                    "no mean of samples (RMSE, F1), return its sums from an EvalFunc and write summarise()."
                )
                raise shared(UserError(message))

    def _probe(self, forward: Forward, indices: Sequence[int]) -> dict[str, float]:
        """The sizes of the main rank's totals, unless they hold noise."""
        found, after = sum_check.sizes(self._tried(forward, indices)), host_generator_states()
        seed_host(derive_seed(self._task.config.seed, "eval probe"))
        found, drew = self._ranks.gather((found, bool(found) and host_generator_states() != after))[0]
        self._is_noisy |= drew
        return {} if drew else found

    def _tried(self, forward: Forward, indices: Sequence[int]) -> dict[str, Any]:
        with suppress(Exception):  # a func may reject a sample that comes twice; any other fault shows when it counts
            if (item := self._reader(Request(0, indices, False))).failure is None:
                seed_all(derive_seed(self._task.config.seed, "eval probe"), self._ranks.device)
                with sum_check.ConstantNoise():
                    return self._uncounted(forward, item)
        return {}

    def _uncounted(self, forward: Forward, item: Loaded) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as discarded:
            func = self._func(self._task, self._name, Path(discarded))
            with self._metric_objects(func, forward):
                return self._forward(func, forward, item)
