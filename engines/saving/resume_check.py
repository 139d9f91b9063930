"""Refusing to resume a run on other settings or other data."""

from collections.abc import Mapping, Sequence

from engines.configuration.config_files import as_text, differences, load_config, to_values
from engines.configuration.presets import read_yaml
from engines.configuration.task_lookup import current_task_path
from engines.errors import UserError
from engines.renaming import current_key
from engines.runtime.run_log import log
from engines.saving.checkpoints import CONFIG, Checkpoint
from engines.task import Task

# Keys and sections that do not alter what is trained or how checkpoints are compared.
HARMLESS = (
    "name", "overridden", "origin", "deterministic", "log", "infer", "checkpoint",
    "eval.every_steps", "eval.every_epochs", "eval.first_epoch", "eval.batch_size", "eval.num_workers",
    "eval.distributed", "eval.patience",
    "train.num_workers", "train.prefetch", "train.max_minutes", "train.max_skipped_updates",
    "train.max_skipped_samples", "train.init_from", "train.init_strict", "train.compile",
    "train.activation_checkpointing", "train.sharded", "train.shard_modules",
)  # fmt: skip
_LENGTH = ("train.epochs", "train.max_steps")  # judged by the step count that they give


def changed_settings(checkpoint: Checkpoint, task: Task) -> list[str]:
    saved, current = read_yaml(checkpoint.folder / CONFIG), to_values(task.config)
    if current_task_path(str(saved.get("task_class"))) == current_task_path(str(current["task_class"])):
        saved["task_class"] = current["task_class"]
        try:  # a key added since the checkpoint was written counts as its default
            saved = to_values(load_config(as_text(saved), task=Task(task.Settings()))) | {
                "task_class": saved["task_class"]
            }
        except (UserError, TypeError, ValueError):
            log.debug("The stored config does not fit today's settings; comparing it as it stands.")
    ignored = [*HARMLESS, *_LENGTH, *(current_key(f"task.{key}", task.Settings) for key in task.harmless_keys)]
    return [
        f"{key}: {change}"
        for key, change in differences(saved, current).items()
        if not any(f"{key}.".startswith(f"{harmless}.") for harmless in ignored)
    ]


def changed_data(checkpoint: Checkpoint, fingerprints: Mapping[str, str], total_steps: int) -> list[str]:
    changes = [
        f"data '{name}': {change}" for name, change in differences(checkpoint.manifest["data"], fingerprints).items()
    ]
    planned = checkpoint.manifest["total_steps"]
    if total_steps > planned and not changes:
        log.info(
            f"The run grows from {planned} to {total_steps} steps. Its learning rate follows the new length from here, "
            "so the result differs from that of a run planned this long."
        )
    elif checkpoint.manifest["step"] < total_steps < planned:
        changes.append(f"the run's length: {planned} -> {total_steps} steps")
    return changes


def refuse_unless_accepted(checkpoint: Checkpoint, changes: Sequence[str], accepted: bool) -> None:
    if not changes:
        return
    listed = "".join(f"\n  {change}" for change in changes)
    if not accepted:
        raise UserError(
            f"This differs from the run that saved {checkpoint.folder}:{listed}\n"
            "Ways forward:\n"
            "  undo the change, to resume exactly;\n"
            "  --accept_changes, to resume with it;\n"
            "  --restart, to move the old run aside and start again;\n"
            f"  --run_dir NEW, for a separate run (add train.init_from={checkpoint.folder} to keep the weights)."
        )
    log.warning(f"Resuming with accepted changes:{listed}")
