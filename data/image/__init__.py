"""Image datasets and augmentation."""

from stepkeel_base.moved import keep_old_paths

keep_old_paths(
    {f"data.image.segment_{name}": f"data.segmentation.{name}" for name in ("folders", "masks", "samples", "shapes")}
)
