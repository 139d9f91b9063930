"""Sending values, tables and pictures to TensorBoard and Accelerate's other trackers. Main process only."""

import errno
import json
import re
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from PIL import Image
from torch import Tensor

from engines.config import Config
from engines.configuration.privacy import Redaction, stored_values
from engines.configuration.values import flatten
from engines.errors import UserError, describe, did_you_mean, warn
from engines.report.services import report_loss, service_for
from engines.report.tables import as_table, markdown_table
from engines.runtime.storage import json_line, write_text

_RUN_IDS = "tracker_runs.json"
_PICTURES_PER_SET = 8
_MOST_IN_A_FAMILY = 40
_FAMILY = re.compile(r"([^/]+/)?[^\W_]+[\W_]")


def check_trackers(names: list[str]) -> None:
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"log.trackers: unknown tracker '{name}'. {did_you_mean(name, LOGGER_TYPE_TO_CLASS)}")
        if name not in map(str, get_available_trackers()):
            raise UserError(f"log.trackers: '{name}' is not installed. Install it with: pip install {name}")


class Trackers:
    def __init__(self, accelerator: Any, config: Config, first_step: int) -> None:
        self._accelerator, self._best_metric = accelerator, config.checkpoint.best_metric
        self._board, self._redact = None, Redaction(stored_values(config))
        self._services = {name: service_for(name) for name in config.log.trackers}
        try:
            self._start(config, first_step)
        except Exception as error:
            remote = [name for name in self._services if name != "tensorboard"]
            if not remote or hasattr(error, "exit_code") or getattr(error, "errno", None) == errno.ENOSPC:
                raise
            advice = f" To open a new run there, delete {self._ids_file}." if self._ids_file.exists() else ""
            raise UserError(f"log.trackers: cannot start {' or '.join(remote)} ({describe(error)}).{advice}") from error

    @property
    def _ids_file(self) -> Path:
        return Path(self._accelerator.logging_dir) / _RUN_IDS

    def _start(self, config: Config, first_step: int) -> None:
        if not self._services:
            return
        ids = json.loads(self._ids_file.read_bytes()) if self._ids_file.exists() else {}
        options = {name: service.options(ids.get(name)) for name, service in self._services.items()}
        # purge_step hides what an interrupted launch logged beyond its last checkpoint.
        options["tensorboard"] = {"purge_step": first_step + 1}
        self._accelerator.init_trackers(self._redact.config()["name"].replace("/", "-"), init_kwargs=options)
        settings = {
            key: v if isinstance(v, int | float) else str(v)
            for key, v in flatten(self._redact.config()).items()
            if not key.startswith("record.")
        }
        for tracker in self._accelerator.trackers:
            if tracker.name == "tensorboard":
                self._board = tracker.writer
            elif run_id := self._services[tracker.name].start(tracker, settings):
                ids[tracker.name] = run_id
                write_text(self._ids_file, json_line(ids))

    def add_scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        if self._services:
            charted = _without_crowds(
                {name: v for name, v in values.items() if v or (v == 0 and not name.startswith("seconds/"))},
                self._best_metric,
            )
            for tracker in self._accelerator.trackers:
                self._services[tracker.name].post(tracker, step, charted)

    def add_histogram(self, step: int, name: str, values: Tensor) -> None:
        if self._board and values.numel() and values.isfinite().all():
            self._board.add_histogram(name, values.float(), step)

    def add_evaluation(self, step: int, results: Mapping[str, Mapping[str, Any]], folder: Path) -> None:
        if not self._board:
            return
        for name, metrics in results.items():
            for key, value in metrics.items():
                if table := as_table(self._redact(value)):
                    self._board.add_text(f"{name}/{key}", markdown_table(table), step)
            for path in sorted((folder / name / "pictures").glob("*.png"))[:_PICTURES_PER_SET]:
                with Image.open(path) as picture:
                    self._board.add_image(
                        f"{name}/{path.stem}", np.array(picture.convert("RGB")), step, dataformats="HWC"
                    )

    def close(self) -> None:
        # Not Accelerator.end_training, which also destroys the process group that a later eval would need.
        is_unwinding = sys.exception() is not None
        for tracker in self._accelerator.trackers:
            try:
                self._services[tracker.name].close(tracker)
            except Exception as error:
                if not is_unwinding:  # or else it is most likely the cause, and is about to be shown
                    report_loss(tracker.name, describe(error))


def _without_crowds(values: dict[str, float], wanted: str | None) -> dict[str, float]:
    """Keeps the first members of a family: names that differ only after a metric's first word, as `val/iou_<class>`."""
    kept: dict[str, float] = {}
    sizes: Counter[str] = Counter()
    for name, value in values.items():
        family = found[0] if (found := _FAMILY.match(name)) else name
        sizes[family] += 1
        if sizes[family] <= _MOST_IN_A_FAMILY or wanted in (name, name.partition("/")[2]):
            kept[name] = value
        elif sizes[family] == _MOST_IN_A_FAMILY + 1:
            warn(f"Trackers get the first {_MOST_IN_A_FAMILY} values named {family}*; metrics.jsonl has them all.")
    return kept
