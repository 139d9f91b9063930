"""Networks for 2D images."""

from stepkeel_base.moved import keep_old_paths

keep_old_paths({"models.image.segmenter": "models.segmentation.segmenter"})
