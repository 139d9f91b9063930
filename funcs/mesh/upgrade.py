"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

RENAMED_KEYS = {"infer": "inference"}
FORMER_DEFAULTS = {"inference.use_exif": False}
