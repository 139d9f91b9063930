"""What the report reads from a run folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.configuration.privacy import Redaction
from engines.errors import UserError
from engines.runtime.storage import read_json_lines
from engines.saving.changes import stored_config
from engines.saving.checkpoints import CONFIG, by_step
from engines.saving.run_folder import EVENTS, METRICS_LOG
from engines.saving.scoreboard import HISTORY, read_results


@dataclass(frozen=True)
class Run:
    label: str
    config: dict[str, Any]
    lines: list[dict[str, Any]]  # metrics.jsonl
    events: list[dict[str, Any]]
    evaluation: Path | None  # the folder of the last evaluation made in training
    results: dict[str, dict[str, Any]]

    @classmethod
    def read(cls, folder: Path, label: str) -> "Run":
        if not (folder / CONFIG).is_file() or not (folder / METRICS_LOG).is_file():
            raise UserError(
                f"{folder} is not a run folder: it has no {CONFIG} and {METRICS_LOG}. Name a --run_dir of training."
            )
        evaluation = next(reversed(by_step(folder / HISTORY).values()), None)
        redact = Redaction(stored_config(folder))  # a report is passed around
        events, results = read_json_lines(folder / EVENTS), read_results(evaluation) if evaluation else {}
        return cls(
            label, redact.config(), read_json_lines(folder / METRICS_LOG), redact(events), evaluation, redact(results)
        )

    def curve(self, key: str) -> list[tuple[float, float]]:
        return [(line["step"], line[key]) for line in self.lines if isinstance(line.get(key), int | float)]

    def seconds(self, activity: str) -> float:
        return sum(value for _, value in self.curve(f"seconds/{activity}"))
