# Semantic segmentation with a pretrained transformers backbone. Pass task.root=FOLDER.
base: segmentation/unet
task:
  backbone: facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056
  widths: [16, 32, 64, 128]
  crop: 448
train: {epochs: 40}
optimizer:
  lr: 1.0e-3
  lr_by_name: {backbone: 2.0e-5}
