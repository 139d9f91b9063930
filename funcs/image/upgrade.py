"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

from engines.saving.upgrade import Stored

FORMER_DEFAULTS = {"max_matrix_classes": 1000}
RENAMED_TASKS = {"funcs.image.segment_task.SegmentTask": "funcs.segmentation.task.SegmentTask"}
RENAMED_PRESETS = {
    "image/segment": "segmentation/unet",
    **{f"image/segment_{name}": f"segmentation/{name}" for name in ("demo", "finetune", "smoke")},
}


def upgrade(stored: Stored) -> None:
    if stored.facts:
        stored.facts = {"class_names": stored.facts.pop("classes"), "multi_label": False} | stored.facts
