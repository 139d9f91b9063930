"""Image classification and 2D semantic segmentation."""
