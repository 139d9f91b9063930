"""A task's evaluation sets, and the folders of their results."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from engines.errors import UserError, did_you_mean
from engines.evaluate.scoring import SetScorer
from engines.feeding.data_loaders import as_eval_set
from engines.files import Written, remove, staging_path
from engines.files.written import files_in
from engines.runtime.forward import Forward
from engines.runtime.ranks import Ranks
from engines.runtime.seeding import derive_seed, seed_host
from engines.runtime.signals import StopRequest
from engines.runtime.storage import write_text, writing
from engines.saving.run_folder import written_in
from engines.saving.scoreboard import METRICS
from engines.task import EvalSet, Task

Results = dict[str, dict[str, Any]]  # set name -> the content of its metrics.json


def chosen_sets(task: Task, ranks: Ranks, in_training: bool) -> dict[str, EvalSet]:
    """Collective. Those of the task's sets that `eval.sets` asks for."""

    def eval_sets() -> Mapping[str, EvalSet]:
        seed_host(derive_seed(task.config.seed, "data"))  # as for streams(), so that a random split agrees
        return {name: as_eval_set(name, given, task.config.seed) for name, given in task.eval_sets().items()}

    names = task.config.eval.sets
    offered = ranks.main_first(eval_sets) if names != [] else {}
    if names is None:
        names = [name for name, eval_set in offered.items() if eval_set.in_training or not in_training]
    for name in names:
        if name not in offered:
            raise UserError(f"eval.sets: the task has no set '{name}'. {did_you_mean(name, offered)}")
        if not name or name.startswith(".") or Path(name).name != name:
            raise UserError(f"The evaluation set name '{name}' cannot be a folder's name. Use letters, digits and '_'.")
        if not hasattr(offered[name].dataset, "__len__") or len(offered[name].dataset) == 0:
            raise UserError(
                f"The evaluation set '{name}' is empty, or has no length. Check its data, or set eval.sets."
            )
    return {name: offered[name] for name in names}


class Evaluator:
    """Every method is collective. `options` are a `SetScorer`'s."""

    def __init__(self, task: Task, sets: Mapping[str, EvalSet], ranks: Ranks, batch_size: int, **options: Any) -> None:
        self._task, self.sets, self._ranks = task, sets, ranks
        self._scorers = {name: SetScorer(task, name, each, ranks, batch_size, **options) for name, each in sets.items()}

    def check_funcs(self, forward: Forward) -> None:
        """Refuse batch means now, where a first batch shows them, rather than after hours of training."""
        for scorer in self._scorers.values():
            scorer.start(forward)

    def run(self, forward: Forward, output_dir: Path, stop: StopRequest) -> Results:
        """Write `output_dir/<set>/` for each set. Its `metrics.json` is there only with all its other files."""
        results = {}
        self._ranks.on_main(partial(self._make_room, output_dir))
        for name, scorer in self._scorers.items():
            results[name] = scorer.score(forward, staging_path(output_dir / name), stop)
            self._ranks.on_main(partial(self._publish, results[name], output_dir / name))
        return results

    def close(self) -> None:
        for scorer in self._scorers.values():
            scorer.close()

    def _make_room(self, output_dir: Path) -> None:
        """Refuses, before any work, to replace what is not ours."""
        run_dir = self._task.run_dir
        with writing(output_dir):
            written, is_usual = Written(output_dir, "results", self._task.overwrite), output_dir == run_dir / "eval"
            if is_usual and written_in(run_dir, "results").is_adopted:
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
            written = Written(folder.parent, "results", self._task.overwrite)
            if folder.is_file():
                written.clear(folder.name)
            written.publish(staging_path(folder), folder.name, last=METRICS)
