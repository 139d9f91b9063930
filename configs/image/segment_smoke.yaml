# Another name for segmentation/smoke.
base: segmentation/smoke
