"""A run's settings are its stored config: what a later launch may change, and refusing the rest."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engines.config import Config
from engines.configuration.launch import ConfigSource, Launch
from engines.configuration.presets import merged, read_yaml
from engines.configuration.privacy import LOCAL_PATH, check_of, stored_values
from engines.configuration.task_lookup import import_task_class, require_trusted
from engines.configuration.values import as_text, assign, differences, is_within, to_values, value_at
from engines.errors import UserError
from engines.runtime.run_log import log
from engines.saving.checkpoints import CONFIG, Checkpoint
from engines.saving.upgrade import Stored, is_outdated, upgrade

if TYPE_CHECKING:
    from engines.task import Task

# Keys and sections that alter neither what is trained nor how checkpoints are compared.
_FREE_IN_TRAINING = (
    "name", "record", "deterministic", "log", "infer", "checkpoint",
    "eval.every_steps", "eval.every_epochs", "eval.first_epoch", "eval.batch_size", "eval.num_workers",
    "eval.distributed", "eval.patience", "eval.min_improvement",
    "train.num_workers", "train.prefetch", "train.max_minutes", "train.max_skipped_updates",
    "train.max_skipped_samples", "train.init_from", "train.init_strict", "train.compile", "train.compile_options",
    "train.activation_checkpointing", "train.sharded", "train.shard_modules", "train.reshard_after_forward",
    "train.cpu_workers", "train.cudnn_benchmark",
)  # fmt: skip
_LENGTH = ("train.epochs", "train.max_steps")  # in training, judged by the step count that they give
_FREE_IN_USE = ("task_class", "eval", "precision", "train.micro_batch_size", "train.tf32")


def stored_config(folder: Path, task_class: type | None = None) -> dict[str, Any]:
    """The values of a run folder's or checkpoint's config."""
    return upgrade(Stored(read_yaml(folder / CONFIG)), task_class).config


def launch_of(source: ConfigSource | None, overrides: Sequence[str] = (), task: "Task | None" = None) -> Launch:
    """A stored config may be passed as a file, whichever release wrote it."""
    is_file = isinstance(source, str | Path) and (path := Path(source).expanduser()).is_file()
    if is_file and is_outdated(values := read_yaml(path)):
        task_class = type(task) if task else import_task_class(upgrade(Stored(values)).config["task_class"])
        source = as_text(upgrade(Stored(values), task_class).config | {"record": {}})
    return Launch(source, overrides, task)


def _task_class(launch: Launch, folder: Path) -> "type[Task]":
    if launch.task:
        return type(launch.task)
    if not (path := launch.task_path):
        require_trusted(path := stored_config(folder).get("task_class"), folder / CONFIG)
    return import_task_class(path)


def config_to_resume(launch: Launch, run_dir: Path) -> Config:
    """The last launch's config, with what this one sets. `changed_settings` then holds it to the checkpoint's."""
    stored = stored_config(run_dir, _task_class(launch, run_dir))
    if launch.source is not None or launch.task:
        assign(stored, "train.max_minutes", None)  # the budget of one launch
        stored["record"]["overridden"].pop("train.max_minutes", None)
    for key in _LENGTH:  # a short trial goes on to the length that the files give
        if isinstance(length := launch.in_files(key), int) and length > (value_at(stored, key) or length):
            stored["record"]["overridden"].pop(key, None)
    return launch.config(stored)


def config_to_use(launch: Launch, checkpoint: Checkpoint, mode: str, accept_changes: bool = False) -> Config:
    """The config that these weights were trained with, and what the launch says of the data and the results."""
    task_class = _task_class(launch, checkpoint.folder)
    own_keys = [f"task.{key}" for key in (*task_class.harmless_keys, *task_class.inference_keys)]
    free = [*_FREE_IN_TRAINING, *_FREE_IN_USE, *own_keys, *["seed"] * (mode == "infer")]
    trained = checkpoint.read(task_class).config
    # The run may have grown, or its data moved, since this checkpoint. The launch is compared with the run as it is.
    run_dir = checkpoint.run_dir
    latest = stored_config(run_dir, task_class) if run_dir and (run_dir / CONFIG).is_file() else trained
    asked = launch.config(latest)
    changes = _changes(latest, asked, launch)
    advice = [
        f"undo the change, or pass --config {checkpoint.folder / CONFIG}, for the settings that it was trained with;",
        "--accept_changes, to use them with it all the same.",
    ]
    _refuse(
        checkpoint, [f"{key}: {changes[key]}" for key in changes if not is_within(key, free)], accept_changes, advice
    )
    values = to_values(asked)
    kept = ["task_class", "record", *own_keys] if mode == "export" else free  # an export states how it was trained
    for key in _changes(trained, asked, launch):
        if not is_within(key, kept) and (key not in changes or mode == "export"):
            while value_at(trained, key, ...) is ... and "." in key:  # an entry that a mapping has gained
                key = key.rpartition(".")[0]
            assign(values, key, value_at(trained, key))
    return launch.bare().config(values)


def _changes(stored: Mapping[str, Any], config: Config, launch: Launch) -> dict[str, str]:
    """A key that the settings have gained counts as its default, and one that they have lost as a change."""
    with suppress(UserError):  # it fits today's settings no more, and is compared as it stands
        filled = stored_values(launch.bare().config(stored)) | {"task_class": stored.get("task_class")}
        stored = merged(stored, filled)
    before, after = ({**each, "precision": each.get("precision") or "no"} for each in (stored, stored_values(config)))
    found, now = differences(before, after), to_values(config)
    private = {key: each for key, each in value_at(stored, "record.private", {}).items() if each.get("template")}
    for key in private.keys() | {key for key, each in config.record.private.items() if each.template}:
        # Compared by hash, and never shown. An export has none, and takes any value.
        found = {name: change for name, change in found.items() if not is_within(name, [key])}
        old = private[key].get("check") if key in private else check_of(key, value_at(stored, key))
        is_withheld = key in private and value_at(now, key) == json.loads(private[key]["template"])
        if old and not is_withheld and old != check_of(key, value_at(now, key)):
            found[key] = "the text from the environment has another value"
    return {key: change for key, change in found.items() if LOCAL_PATH not in change.partition(" -> ")[0]}


def changed_settings(stored: Mapping[str, Any], task: "Task") -> list[str]:
    free = [*_FREE_IN_TRAINING, *_LENGTH, *(f"task.{key}" for key in task.harmless_keys)]
    changes = _changes(stored, task.config, Launch(None, task=task))
    if task.config.train.init_from and "train.init_from" in changes:  # the run would not be what was asked for
        free.remove("train.init_from")
    return [f"{key}: {change}" for key, change in changes.items() if not is_within(key, free)]


def changed_length(manifest: Mapping[str, Any], total_steps: int) -> list[str]:
    planned = manifest["total_steps"]
    if total_steps > planned:
        log.info(
            f"The run grows from {planned} to {total_steps} steps. Its learning rate follows the new length from here, "
            "so the result differs from that of a run planned this long."
        )
    return [f"the run's length: {planned} -> {total_steps} steps"] if manifest["step"] < total_steps < planned else []


def refuse_to_resume(checkpoint: Checkpoint, changes: Sequence[str], accepted: bool) -> None:
    advice = [
        "undo the change, to resume exactly;",
        "--accept_changes, to resume with it;",
        "--restart, to move the old run aside and start again;",
        f"--run_dir NEW, for a separate run (add train.init_from={checkpoint.folder} to keep the weights).",
    ]
    _refuse(checkpoint, changes, accepted, advice)


def _refuse(checkpoint: Checkpoint, changes: Sequence[str], accepted: bool, advice: Sequence[str]) -> None:
    listed, ways = ("".join(f"\n  {line}" for line in lines) for lines in (changes, advice))
    if changes and not accepted:
        raise UserError(f"This differs from the run that saved {checkpoint.folder}:{listed}\nWays forward:{ways}")
    if changes:
        log.warning(f"Going on with accepted changes:{listed}")
