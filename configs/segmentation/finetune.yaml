# Semantic segmentation with a pretrained transformers backbone. Pass task.root=FOLDER.
base: segmentation/unet
task:
  backbone: facebook/dinov2-small
  widths: [16, 32, 64, 128]
  crop: 448
train: {epochs: 40}
optimizer:
  lr: 1.0e-3
  lr_by_name: {backbone: 2.0e-5}
