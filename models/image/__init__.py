"""Networks for 2D images."""

from engines.moved import keep_old_paths

keep_old_paths({"models.image.segmenter": "models.segmentation.segmenter"})
