"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

RENAMED_KEYS = {"export": "inference"}
FORMER_DEFAULTS = {"prepare.occlusion": "points", "prepare.align": False}
