# Another name for segmentation/demo.
base: segmentation/demo
