"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

FORMER_DEFAULTS = {"linear_probe": False}
RENAMED_KEYS = {"outputs": "inference.outputs", "score_max_side": "inference.score_max_side"}
