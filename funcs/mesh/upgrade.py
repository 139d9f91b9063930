"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

RENAMED_KEYS = {"infer": "inference"}
