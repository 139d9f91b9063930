"""3D U-Net segmentation, from a dataset or from one labelled template."""
