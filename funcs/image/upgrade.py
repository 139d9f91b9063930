"""What earlier releases stored, in the form that `engines.saving.upgrade` reads."""

RENAMED_TASKS = {"funcs.image.segment_task.SegmentTask": "funcs.segmentation.task.SegmentTask"}
RENAMED_PRESETS = {
    "image/segment": "segmentation/unet",
    **{f"image/segment_{name}": f"segmentation/{name}" for name in ("demo", "finetune", "smoke")},
}
