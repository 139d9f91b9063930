"""Sending values, tables and pictures to TensorBoard and Accelerate's other trackers. Main process only."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from PIL import Image
from torch import Tensor

from engines.config import Config
from engines.configuration.config_files import flatten, to_values
from engines.errors import UserError, did_you_mean
from engines.report.tables import as_table, format_cell, markdown_text

_PICTURES_PER_SET = 8


def check_trackers(names: list[str]) -> None:
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"log.trackers: unknown tracker '{name}'. {did_you_mean(name, LOGGER_TYPE_TO_CLASS)}")
        if name not in map(str, get_available_trackers()):
            raise UserError(f"log.trackers: '{name}' is not installed. Install it with: pip install {name}")


class Trackers:
    def __init__(self, accelerator: Any, config: Config, first_step: int) -> None:
        self._accelerator = accelerator
        # purge_step hides what an interrupted launch logged beyond its last checkpoint.
        options = {"tensorboard": {"purge_step": first_step + 1}}
        accelerator.init_trackers(config.name.replace("/", "-"), init_kwargs=options)
        self._board = None
        for tracker in accelerator.trackers:
            if tracker.name == "tensorboard":
                self._board = tracker.writer
            else:
                settings = flatten(to_values(config))
                tracker.store_init_configuration(
                    {key: v if isinstance(v, int | float) else str(v) for key, v in settings.items()}
                )

    def add_scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        self._accelerator.log({name: value for name, value in values.items() if value is not None}, step=step)

    def add_histogram(self, step: int, name: str, values: Tensor) -> None:
        if self._board and values.numel() and values.isfinite().all():
            self._board.add_histogram(name, values.float(), step)

    def add_evaluation(self, step: int, results: Mapping[str, Mapping[str, Any]], folder: Path) -> None:
        if not self._board:
            return
        for name, metrics in results.items():
            for key, value in metrics.items():
                if table := as_table(value):
                    rows = [table.columns, ["---"] * len(table.columns), *table.rows]
                    cells = [[markdown_text(format_cell(cell)) for cell in row] for row in rows]
                    self._board.add_text(f"{name}/{key}", "\n".join(f"| {' | '.join(row)} |" for row in cells), step)
            for path in sorted((folder / name / "pictures").glob("*.png"))[:_PICTURES_PER_SET]:
                with Image.open(path) as picture:
                    self._board.add_image(
                        f"{name}/{path.stem}", np.array(picture.convert("RGB")), step, dataformats="HWC"
                    )

    def close(self) -> None:
        # Not Accelerator.end_training, which also destroys the process group that a later eval would need.
        for tracker in self._accelerator.trackers:
            tracker.finish()
