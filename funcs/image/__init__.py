"""Image classification."""

from stepkeel_base.moved import keep_old_paths

keep_old_paths(
    {
        f"funcs.image.segment_{name}": f"funcs.segmentation.{name}"
        for name in ("evaluation", "inference", "settings", "task")
    }
)
