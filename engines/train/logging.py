"""A run's progress since the last log point, sent to the console, `metrics.jsonl` and the trackers."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from engines.errors import warn
from engines.evaluate.evaluator import Results
from engines.files import Written
from engines.report.page import report_of
from engines.report.tables import headline
from engines.report.trackers import Trackers
from engines.runtime.batches import read_values
from engines.runtime.progress import Progress
from engines.runtime.ranks import Ranks
from engines.runtime.run_log import log
from engines.runtime.sharding import whole
from engines.runtime.storage import publish_text, writing
from engines.saving.run_folder import REPORT, RunFolder
from engines.saving.scoreboard import scalars
from engines.task import Task
from engines.train.faults import Faults
from engines.train.gradients import Update
from engines.train.setup import Setup

Key = TypeVar("Key")
_SECONDS_BETWEEN_REPORTS = 60


def _sums(entries: list[tuple[Key, Any]]) -> dict[Key, float]:
    sums: dict[Key, float] = defaultdict(float)
    for (key, _), value in zip(entries, read_values([value for _, value in entries]), strict=True):
        sums[key] += value
    return sums


def means(entries: list[tuple[str, Any]]) -> dict[str, float]:
    """Of numbers and scalar tensors, by name."""
    counts, sums = Counter(name for name, _ in entries), _sums(entries)
    return {name: total / counts[name] for name, total in sums.items()}


class Meter:
    def __init__(self, name_objectives: bool) -> None:
        self._name_objectives = name_objectives
        self.updates: list[Update] = []
        self._with_gradient: set[tuple[str, str]] = set()  # (objective, term), at any time in this launch
        self.seconds = dict.fromkeys(("data", "compute", "saving", "evaluation"), 0.0)  # of this launch
        self._seconds_at_last_read = dict(self.seconds)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[activity] += time.perf_counter() - started

    def read(self, ranks: Ranks) -> dict[str, float]:
        """Collective. Means over the updates that were applied, each over its whole global batch."""
        applied = [update for update in self.updates if not update.faulty]
        self.updates = []
        own = _sums([((update.objective, name), value) for update in applied for _, name, value in update.terms])
        shown = _sums([((update.objective, name), value) for update in applied for name, value in update.logged])
        with_gradient = {(update.objective, name) for update in applied for name in update.differentiable}
        norms: dict[str, list[float]] = defaultdict(list)
        for update, norm in zip(applied, read_values([update.gradient_norm for update in applied]), strict=True):
            norms[update.objective].append(norm)

        values: dict[str, float] = defaultdict(float)
        reports = ranks.gather((own, shown, with_gradient))
        self._with_gradient.update(*(found for *_, found in reports))
        for terms, logged, _ in reports:
            for (objective, name), total in terms.items():
                mean = total / len(norms[objective])
                values["loss"] += mean
                if self._name_objectives or name != "loss":
                    values[self._key("loss", objective, name)] += mean
                if total and (objective, name) not in self._with_gradient:
                    warn(
                        f"The loss term '{name}' has no gradient: it adds to the logged loss, and trains nothing. If "
                        "it is a value to watch, return it as Logged(value)."
                    )
            for (objective, name), total in logged.items():
                values[self._key("logged", objective, name)] += total / len(norms[objective])
        for objective, found in norms.items():
            if finite := list(filter(math.isfinite, found)):  # an fp16 overflow is not a fault, nor a norm
                values[f"grad_norm/{objective}" if self._name_objectives else "grad_norm"] = sum(finite) / len(finite)
        return dict(values)

    def _key(self, kind: str, objective: str, name: str) -> str:
        return f"{kind}/{objective}/{name}" if self._name_objectives else f"{kind}/{name}"

    def read_seconds(self) -> dict[str, float]:
        spent = {
            f"seconds/{name}": round(total - self._seconds_at_last_read[name], 4)
            for name, total in self.seconds.items()
        }
        self._seconds_at_last_read = dict(self.seconds)
        return spent


class Logbook:
    """Every method is collective, except `close` and the main rank's `refresh_report`."""

    def __init__(self, task: Task, setup: Setup, folder: RunFolder, faults: Faults, ranks: Ranks) -> None:
        self._setup, self._folder, self._faults, self._ranks = setup, folder, faults, ranks
        self._histograms = task.config.log.histograms
        self._written_step = setup.step
        self.meter = Meter(name_objectives=len(task.objectives()) > 1)
        self._trackers: Any = None
        self._reported_at = time.monotonic()

        def start_trackers() -> None:
            with writing(folder.path):
                self._trackers = Trackers(ranks.accelerator, task.config, setup.step)

        ranks.on_main(start_trackers)
        self._progress = Progress("train", "step", setup.feeds.timeline.total_steps, setup.step, shown=ranks.is_main)

    def add_step(self, updates: list[Update], data_seconds: float, compute_seconds: float) -> None:
        self.meter.updates += updates
        self.meter.seconds["data"] += data_seconds
        self.meter.seconds["compute"] += compute_seconds
        if not self._setup.updater.decide_on_device:
            self._faults.review_updates(updates)
        self._progress.advance()

    def write(self, step: int) -> None:
        """A log point: the only place where the loop reads values from a GPU."""
        if step == self._written_step:
            return
        self._written_step = step
        prepared = self._setup.prepared
        with self.meter.timing("compute"):  # the wait for the device to catch up
            if self._setup.updater.decide_on_device:
                self._faults.review_updates(self.meter.updates)
            values = self.meter.read(self._ranks)
            values |= {f"logged/{name}": mean for name, mean in means(prepared.run.logged).items()}
            prepared.run.logged.clear()
        values |= prepared.rates.last_used() | self.meter.read_seconds()
        if prepared.scaler:
            values["loss_scale"] = prepared.scaler.get_scale()
        self._progress.note(f"loss {values.get('loss', float('nan')):.4g}, lr {values['lr']:.3g}")
        self._ranks.on_main(partial(self._record, step, values))
        for name, parameter in prepared.model.named_parameters() if self._histograms else ():
            for kind, tensor in (("weights", parameter), ("gradients", parameter.grad)):
                if tensor is not None and parameter.requires_grad:
                    self._ranks.on_main(partial(self._record_histogram, step, f"{kind}/{name}", whole(tensor.detach())))

    def add_evaluation(self, step: int, results: Results, folder: Path, is_best: bool) -> None:
        for name, metrics in results.items():
            log.info(f"step {step}, {name}: {headline(metrics)}{' (best so far)' if is_best else ''}")

        def record() -> None:
            self._record(step, scalars(results))
            self._folder.add_metrics(step, self.meter.read_seconds())
            with writing(self._folder.path):
                self._trackers.add_evaluation(step, results, folder)

        self._ranks.on_main(record)

    def refresh_report(self, at_once: bool = True) -> None:
        if at_once or time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            with writing(self._folder.path):
                publish_text(Written(self._folder.path, "results"), REPORT, report_of([self._folder.path]))
            self._reported_at = time.monotonic()

    def close(self) -> None:
        self._progress.close()
        if self._trackers:
            with suppress(OSError):  # a full disk has been reported by now
                self._trackers.close()

    def _record(self, step: int, values: Mapping[str, float | None]) -> None:
        self._folder.add_metrics(step, {"epoch": self._setup.feeds.timeline.last_epoch(step), **values})
        with writing(self._folder.path):
            self._trackers.add_scalars(step, values)

    def _record_histogram(self, step: int, name: str, values: Tensor) -> None:
        with writing(self._folder.path):
            self._trackers.add_histogram(step, name, values)
