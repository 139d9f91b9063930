"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

from typing import Any

RENAMED_KEYS = {key: f"inference.{key}" for key in ("action", "network_steps", "refine", "variants", "output")}
FORMER_DEFAULTS = {"inference.stages": ["network", "refine"], "diffusion.null_condition": "blank", "group_by": "none"}


def upgrade(stored: Any) -> None:
    task = stored.config["task"]
    output = task["inference"].get("output", {})
    was_set = "task.inference.output.outside_value" in stored.config["record"]["overridden"]
    if output.get("outside_value") == 0 and not was_set:  # the former default, which in a CT is water
        output["outside_value"] = None
    if task.get("phantoms") and not task.get("root"):  # known by their files' sizes, which vary by processor
        for stream in stored.manifest.get("data", {}).values():
            stream.pop("digest", None)
