"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

from dataclasses import asdict
from typing import Any

from data.lidar.surveys.augment import NO_AUGMENTATION
from funcs.lidar.settings import APPLIES_TO

RENAMED_KEYS = {name: f"inference.{name}" for name in ("class_bias", "tta", "range_vote", "pictures")}
FORMER_DEFAULTS: dict[str, Any] = {
    "las.above_terrain": False,
    "las.training_window": None,
    "las.leave_out": [],
    "las.leave_out_withheld": False,
    "cylinder.published": False,
    "augment.survey": asdict(NO_AUGMENTATION),
}


def upgrade(stored: Any) -> None:
    task = stored.config.get("task", {})
    for key, (decider, values) in APPLIES_TO.items():  # one that had no effect is now refused
        section, name = _place(task, decider)
        if section.get(name, values[0]) not in values:
            section, name = _place(task, key)
            section.pop(name, None)
    if "classes" in stored.facts:
        names = stored.facts["class_names"] = stored.facts.pop("classes")
        if task["dataset"] == "las":
            stored.facts.setdefault("surveys", [])
            # The classes' sizes were not stored. Few training sets hold these two, and a survey's own are the better.
            stored.facts["learnt_classes"] = [name for name in names if name not in ("water", "bridge")]


def _place(task: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    section, _, name = key.rpartition(".")
    return task.get(section, {}) if section else task, name
