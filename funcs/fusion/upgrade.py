"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

from typing import Any

RENAMED_KEYS = {"export": "inference"}
FORMER_DEFAULTS = {"prepare.occlusion": "points", "prepare.align": False}


def upgrade(stored: Any) -> None:
    settings = stored.config.get("task") or {}
    prepare, inference = settings.get("prepare") or {}, settings.get("inference") or {}
    # These had no effect, and are now refused.
    if prepare.get("segmenter"):
        prepare["scores"] = None
    if not inference.get("overwrite_classification"):
        inference["class_codes"] = []
    # Files prepared from scenes were known by their own bytes, and now by the scenes'.
    if stored.facts.get("scenes"):
        for fingerprint in stored.manifest.get("data", {}).values():
            fingerprint.pop("digest", None)
