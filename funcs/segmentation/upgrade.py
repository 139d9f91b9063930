"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

from engines.saving.upgrade import Stored
from funcs.image.upgrade import upgrade_pictures

FORMER_DEFAULTS = {"linear_probe": False, "cache_features": False}
RENAMED_KEYS = {"outputs": "inference.outputs", "score_max_side": "inference.score_max_side"}


def upgrade(stored: Stored) -> None:
    upgrade_pictures(stored)
    task = stored.config["task"]
    task["freeze_backbone"] = bool(task.get("freeze_backbone") and task.get("backbone"))  # it was accepted with none
