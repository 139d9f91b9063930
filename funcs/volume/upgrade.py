"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

from engines.saving.upgrade import Stored

RENAMED_KEYS = {"predict": "inference"}
FORMER_DEFAULTS = {"label_placement": "header"}


def upgrade(stored: Stored) -> None:
    if "plan" in stored.facts:
        stored.facts["plan"] = {"clip_spikes": False, "straighten_above": None} | stored.facts["plan"]
