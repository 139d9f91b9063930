"""Lifting what an earlier release stored to today's format, in memory. Only this module knows that format 1 existed.

A built-in recipe's `funcs/<recipe>/upgrade.py` may hold any of these. Keys are those within `task:`.

    RENAMED_KEYS      old key or section -> today's
    FORMER_DEFAULTS   today's key -> what a run that lacks it was trained with
    RENAMED_TASKS     old `task_class` -> today's
    RENAMED_PRESETS   old name -> today's
    upgrade(stored)   anything else, done in place on a `Stored` whose keys have been renamed and filled in

An old name that a user types is refused with its new one, from the same tables.
"""

import copy
import dataclasses
import re
import typing
from dataclasses import dataclass, field
from typing import Any

from engines.config import FORMAT_VERSION, modes_named_in, usual_mode
from engines.configuration.schema import known_keys
from engines.configuration.task_lookup import renamed_task, upgrade_of
from engines.configuration.values import assign, value_at

# The engine's own keys. Inputs went one at a time, and their predictions stay the same to the bit.
_FORMER_DEFAULTS = {"infer.batch_size": 1, "train.tf32": False}


@dataclass
class Stored:
    """The plain values of a checkpoint. A run folder's config comes alone, and only a resume reads the state."""

    config: dict[str, Any]
    manifest: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    held_out: dict[str, Any] | None = field(default_factory=dict)  # see `HeldOut`


def upgrade(stored: Stored, task_class: type | None = None) -> Stored:
    """Pure. Without the `task_class` that will use them, the task's own settings and facts are left as they are."""
    if value_at(stored.config, "record.format_version") == FORMAT_VERSION:
        return stored
    lifted = Stored(
        *copy.deepcopy((stored.config, stored.manifest, stored.facts)), stored.state and _state(stored.state)
    )
    config, recipe = lifted.config, task_class and upgrade_of(task_class)
    config.pop("origin", None)
    config["task_class"] = renamed_task(str(config.get("task_class"))) or config.get("task_class")
    overridden = [key for key in config.pop("overridden", None) or () if key != "task_class"]
    settings = getattr(task_class, "Settings", None)
    for old, new in getattr(recipe, "RENAMED_KEYS", {}).items():
        if _has_key(settings, new) and not _has_key(settings, old):  # a recipe's tasks differ in their keys
            _move(config, f"task.{old}", f"task.{new}")
            overridden = [f"{key}.".replace(f"task.{old}.", f"task.{new}.", 1)[:-1] for key in overridden]
    former = {f"task.{key}": v for key, v in getattr(recipe, "FORMER_DEFAULTS", {}).items() if _has_key(settings, key)}
    for key, value in (_FORMER_DEFAULTS | former).items():
        sections = [key.rsplit(".", cut)[0] for cut in range(1, key.count(".") + 1)]
        if value_at(config, key, ...) is ... and None not in [value_at(config, name, ...) for name in sections]:
            assign(config, key, copy.deepcopy(value))
    # What the files said of the overridden keys was not recorded, so these hold whatever they say.
    config["record"] = {"format_version": FORMAT_VERSION, "overridden": dict.fromkeys(overridden, "")}
    _engine_settings(config, overridden)
    lifted.held_out = None
    if "data" in lifted.manifest:
        lifted.manifest["eval_data"] = None  # not recorded
        lifted.manifest["data"] = {name: _fingerprint(text) for name, text in lifted.manifest["data"].items()}
    if recipe and hasattr(recipe, "upgrade"):
        recipe.upgrade(lifted)
    return lifted


def is_outdated(values: dict[str, Any]) -> bool:
    """Whether a file that a user passes is a config that an earlier release stored, or a copy of one."""
    return "overridden" in values and "task_class" in values and "base" not in values


def _engine_settings(config: dict[str, Any], overridden: list[str]) -> None:
    saving = config.setdefault("checkpoint", {})
    if saving.get("best_metric") and not saving.get("best_mode") and not usual_mode(saving["best_metric"]):
        saving["best_mode"] = "min" if "min" in modes_named_in(saving["best_metric"]) else "max"
    if saving.get("every_minutes") is None and "checkpoint.every_minutes" not in overridden:
        saving.pop("every_minutes", None)  # the old default, which never saved a long epoch


def _fingerprint(text: str) -> dict[str, Any]:
    """From "23 samples, digest 1f2e, weight 3"."""
    parts = re.fullmatch(r"(?:(\d+) samples|streamed)(?:, digest (.*?))?(?:, weight ([\d.e+-]+))?", text, re.DOTALL)
    size, digest, weight = parts.groups() if parts else (None, text, None)
    found = {"digest": digest, "weight": weight and float(weight)}
    return {"samples": size and int(size)} | {part: value for part, value in found.items() if value}


def _has_key(settings: Any, key: str) -> bool:
    probe: dict[str, Any] = {}
    assign(probe, key, True)
    return dataclasses.is_dataclass(settings) and value_at(
        known_keys(probe, typing.get_type_hints(settings)), key, False
    )


def _move(config: dict[str, Any], old: str, new: str) -> None:
    section, _, name = old.rpartition(".")
    if value_at(config, old, ...) is not ...:
        value, present = value_at(config, section).pop(name), value_at(config, new)
        assign(config, new, present | value if isinstance(present, dict) and isinstance(value, dict) else value)


def _state(state: dict[str, Any]) -> dict[str, Any]:
    """The first release stored only the optimizers, the scaler, the task's state and the loop's."""
    rates = {"added": {}, "by_hand": {}, "overruled": False, "factor": 1.0, "schedulers": []}
    empty = {"rates": rates, "outside": [], "held": {}, "flipped_by_init": {}, "flipped": {}, "averaged": []}
    unchanged = {"new": False, "joined": [], "settings": {}}
    optimizers = {
        name: {"changes": [unchanged] * len(saved["groups"]), "general": {}, "more": {}} | saved
        for name, saved in state["optimizers"].items()
    }
    loop = {"stop_reason": None} | state["loop"]
    loop["streams"] = {
        name: {"start": 0, "read": None, "checksum": None} | place for name, place in loop["streams"].items()
    }
    return empty | state | {"optimizers": optimizers, "loop": loop}
