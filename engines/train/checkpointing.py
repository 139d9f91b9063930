"""The loop's side of saving: what goes into a step's checkpoint, and telling the task once it is whole."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from engines.errors import UserError
from engines.runtime.ranks import Ranks
from engines.saving.checkpoints import WEIGHTS
from engines.task import Task
from engines.train.setup import Setup
from engines.train.state import capture


class Checkpointing:
    """Every method is collective."""

    def __init__(self, task: Task, setup: Setup, ranks: Ranks, on_published: Callable[[], None]) -> None:
        self._on_published = on_published
        self._task, self._setup, self._ranks = task, setup, ranks
        self.saver = setup.saver
        self.saved_step, self.saved_at = setup.step, time.monotonic()
        self._weight_names = set(setup.prepared.model.state_dict())

    def save(self, step: int, loop_state: Mapping[str, Any], best_step: int | None) -> None:
        setup, timeline = self._setup, self._setup.feeds.timeline
        manifest = {
            "step": step,
            "epoch": timeline.last_epoch(step),
            "total_steps": timeline.total_steps,
            "micro_batch_size": setup.feeds.micro_batch_size,
            "processes": self._ranks.count,
            **setup.inputs,
        }
        self.finish()
        setup.feeds.require_same_samplers()
        contents = capture(setup.prepared, loop_state, manifest)
        if added := contents.tensor_files[WEIGHTS].keys() - self._weight_names:
            raise UserError(
                f"The model has gained '{min(added)}' during the run, so its checkpoints would not fit what "
                "build_model returns. Add it there; for pruning, with torch.nn.utils.prune.identity."
            )
        self.saver.save(timeline.checkpoint_name(step), contents, best_step)
        self.saved_step, self.saved_at = step, time.monotonic()

    def finish(self) -> None:
        """Wait for the save in flight, if there is one. Raises its failure."""
        self.saver.wait()
        if self._ranks.sum([self.saver.published is not None])[0]:
            folder, self.saver.published = self.saver.published, None
            self._on_published()
            if "after_save" in self._setup.updater.hooks:
                self._ranks.on_main(partial(self._task.after_save, folder))  # type: ignore[arg-type]
