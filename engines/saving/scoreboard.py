"""The evaluations made during a run, and which checkpoint they call best.

They are read back from their folders rather than saved in checkpoints: an evaluation has either been published whole,
or is made again.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from engines.config import CheckpointConfig, usual_mode
from engines.errors import UserError, did_you_mean
from engines.runtime.run_log import log
from engines.runtime.storage import write_text
from engines.saving.checkpoints import by_step

METRICS = "metrics.json"
HISTORY = "eval_history"
SCORES = ".scores.json"  # an evaluation's numbers without its tables, which may run to megabytes


def scalars(results: Mapping[str, Mapping[str, Any]]) -> dict[str, float | None]:
    """The top-level numbers, keyed "set/metric"."""
    return {
        f"{name}/{key}": value
        for name, metrics in results.items()
        for key, value in metrics.items()
        if isinstance(value, int | float | None) and key != "num_samples"
    }


def full_name(metric: str | None, names: Iterable[str]) -> str:
    """As "set/metric": one without a set is that of the first set that has it."""
    return next((name for name in names if metric in (name, name.partition("/")[2])), metric or "")


def read_results(folder: Path) -> dict[str, dict[str, Any]]:
    return {path.parent.name: json.loads(path.read_bytes()) for path in sorted(folder.glob(f"*/{METRICS}"))}


def write_scores(folder: Path, scores: Mapping[str, float | None]) -> None:
    write_text(folder / SCORES, json.dumps(scores))


def _read_scores(folder: Path) -> dict[str, float | None]:
    with suppress(OSError, ValueError):
        return json.loads((folder / SCORES).read_bytes())
    return scalars(read_results(folder))


def _question_mode(config: CheckpointConfig) -> None:
    usual, ends = usual_mode(config.best_metric), {"max": "highest", "min": "lowest"}
    if config.best_metric and usual and config.mode != usual:
        log.warning(
            f"checkpoint.best_mode is {config.mode}, so the best checkpoint is the one with the {ends[config.mode]} "
            f"'{config.best_metric}', which is usually the worst. If so, train with checkpoint.best_mode={usual}; "
            "until then, pass --checkpoint latest."
        )


class Scoreboard:
    def __init__(self, run_dir: Path, config: CheckpointConfig, only: Collection[int] | None = None) -> None:
        """With `only`, the evaluations of those steps alone are read."""
        self.scores = {
            step: _read_scores(folder)
            for step, folder in by_step(run_dir / HISTORY).items()
            if only is None or step in only
        }
        self.metric = config.best_metric
        self._sign = 1 if config.mode == "max" else -1
        _question_mode(config)

    def add(self, step: int, scores: dict[str, float | None]) -> None:
        if self.metric and full_name(self.metric, scores) not in scores:
            wanted = self.metric if "/" in self.metric else f"{next(iter(scores), '').partition('/')[0]}/{self.metric}"
            raise UserError(f"checkpoint.best_metric: there is no '{wanted}'. {did_you_mean(wanted, scores)}")
        self.scores[step] = scores

    def ranking(self) -> list[int]:
        """Evaluated steps, best first; of equals, the earliest."""
        values = {
            step: value
            for step, scores in self.scores.items()
            if (value := scores.get(full_name(self.metric, scores))) is not None
        }
        return sorted(values, key=lambda step: (-self._sign * values[step], step))

    def evaluations_since_gain(self, least: float) -> int:
        """Since the last one that beat the mark by more than `least`, and so set a new one."""
        mark, count = None, 0
        for _, scores in sorted(self.scores.items()):
            value = scores.get(full_name(self.metric, scores))
            if value is not None and (mark is None or self._sign * (value - mark) > least):
                mark, count = value, 0
            elif mark is not None:
                count += 1
        return count
