"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

from dataclasses import asdict
from typing import Any

from data.lidar.surveys.augment import NO_AUGMENTATION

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
    if "classes" in stored.facts:
        stored.facts.update({"surveys": [], "class_names": stored.facts.pop("classes")} | stored.facts)
