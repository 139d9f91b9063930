"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

RENAMED_KEYS = {key: f"inference.{key}" for key in ("action", "network_steps", "refine", "variants", "output")}
FORMER_DEFAULTS = {"inference.stages": ["network", "refine"]}
