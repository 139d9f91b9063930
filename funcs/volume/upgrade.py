"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

from engines.saving.upgrade import Stored

RENAMED_KEYS = {"predict": "inference"}
FORMER_DEFAULTS = {"label_placement": "header", "group_by": "none"}


def upgrade(stored: Stored) -> None:
    if "plan" in stored.facts:
        stored.facts["plan"] = {"clip_spikes": False, "straighten_above": None} | stored.facts["plan"]
    if stored.config["task_class"] == "funcs.volume.demo.DemoTask":  # its files' sizes stood for it
        for stream in stored.manifest.get("data", {}).values():
            stream.pop("digest", None)
