"""Reporting a training run's progress: to the console, `metrics.jsonl` and the trackers."""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from engines.report.page import write_report
from engines.report.tables import headline
from engines.report.trackers import Trackers
from engines.runtime.progress import Progress
from engines.runtime.ranks import Ranks
from engines.runtime.run_log import log
from engines.runtime.sharding import whole
from engines.runtime.storage import writing
from engines.saving.run_folder import RunFolder
from engines.saving.scoreboard import scalars
from engines.task import Task
from engines.train.faults import Faults
from engines.train.meter import Meter, means
from engines.train.training_setup import Setup
from engines.train.updates import Update
from engines.use.evaluation import Results

_SECONDS_BETWEEN_REPORTS = 60


class Logbook:
    """Every method is collective, but for `close` and the main rank's `refresh_report`."""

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
        learner = self._setup.learner
        with self.meter.timing("compute"):  # the wait for the device to catch up
            if self._setup.updater.decide_on_device:
                self._faults.review_updates(self.meter.updates)
            values = self.meter.read(self._ranks)
            values |= {f"logged/{name}": mean for name, mean in means(learner.run.logged).items()}
            learner.run.logged.clear()
        values |= learner.rates.last_used() | self.meter.read_seconds()
        if learner.scaler:
            values["loss_scale"] = learner.scaler.get_scale()
        self._progress.note(f"loss {values.get('loss', float('nan')):.4g}, lr {values['lr']:.3g}")
        self._ranks.on_main(partial(self._record, step, values))
        for name, parameter in learner.model.named_parameters() if self._histograms else ():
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
            write_report([self._folder.path], self._folder.path / "report.html")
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
