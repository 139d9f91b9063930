# Another name for segmentation/unet.
base: segmentation/unet
