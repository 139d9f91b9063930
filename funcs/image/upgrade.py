"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

from engines.saving.upgrade import Stored

FORMER_DEFAULTS = {
    "max_matrix_classes": 1000,
    "group_column": "none",
    "whole_picture": False,
    "augment.margin": 0.0,
    "cache_features": False,
}
RENAMED_TASKS = {"funcs.image.segment_task.SegmentTask": "funcs.segmentation.task.SegmentTask"}
RENAMED_PRESETS = {
    "image/segment": "segmentation/unet",
    **{f"image/segment_{name}": f"segmentation/{name}" for name in ("demo", "finetune", "smoke")},
}


def upgrade(stored: Stored) -> None:
    if stored.facts:
        stored.facts = {"class_names": stored.facts.pop("classes"), "multi_label": False} | stored.facts
    upgrade_pictures(stored)


def upgrade_pictures(stored: Stored) -> None:
    """Every file became 8-bit RGB, and a backbone got its processor's mean and std alone."""
    if stored.facts:
        stored.facts |= {"bands": {"flattens": True}, "cached_weights": None}
        if stored.facts["backbone"]:
            stored.facts["backbone"] |= {"channels": [0, 1, 2], "fits_patches": False}
