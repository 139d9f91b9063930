"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

RENAMED_KEYS = {name: f"inference.{name}" for name in ("class_bias", "tta", "range_vote", "pictures")}
