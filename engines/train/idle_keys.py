"""Refusing a key that the user has set, and that can have no effect."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from engines.config import Config
from engines.configuration.values import is_within, to_values, value_at
from engines.errors import UserError
from engines.runtime.ranks import shared
from engines.runtime.reads import recording_reads
from engines.task import Task

_NEEDS = {
    "train.init_strict": "train.init_from",
    "train.compile_options": "train.compile",
    "checkpoint.best_mode": "checkpoint.best_metric",
}


@contextmanager
def noting_reads(config: Config, read: set[str]) -> Iterator[None]:
    """Adds the keys of the optimizer and the schedule that the engine or the task reads in the block."""
    with recording_reads(config.optimizer) as optimizer, recording_reads(config.schedule) as schedule:
        yield
    read |= {f"optimizer.{name}" for name in optimizer} | {f"schedule.{name}" for name in schedule}
    if config.schedule.name == "constant":  # which is true of any task, whatever its own schedulers do
        read.add("schedule.name")


def refuse_idle_keys(task: Task, chosen: Sequence[str], read: Collection[str], has_eval_sets: bool) -> None:
    # Hooks and losses have not run yet, so there it is enough that they name a key.
    later = (task.before_step, task.after_step, task.after_evaluation, task.loss)
    named = {name for method in later for name in getattr(getattr(method, "__code__", None), "co_names", ())}
    config = task.config
    for key in chosen:
        section, _, name = key.partition(".")
        needed = next((other for each, other in _NEEDS.items() if is_within(key, [each])), None)
        if section in ("optimizer", "schedule") and not (is_within(key, read) or {section, name} <= named):
            cause = f"neither the task nor its optimizers and schedule read it. Use self.config.{key} in the task"
        elif needed and needed not in chosen and not value_at(to_values(config), needed):
            cause = f"{needed} is not. Set that too"
        elif key in ("eval.patience", "checkpoint.best_metric") and not has_eval_sets and config.eval.sets is None:
            cause = "the task has no evaluation set. Give it one in eval_sets()"
        else:
            continue
        if value_at(to_values(config), key, ...) is not None or section in ("optimizer", "schedule"):
            raise shared(UserError(f"{key} is set, and can have no effect: {cause}, or leave the key out."))
