# Another name for segmentation/finetune.
base: segmentation/finetune
