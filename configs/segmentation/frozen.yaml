# Semantic segmentation on a frozen DINOv2-small: minutes on a CPU, and enough for a hundred photos. Pass task.root=FOLDER.
base: segmentation/unet
task:
  backbone: facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056
  freeze_backbone: true
  class_balance: 0.3
  widths: [12, 24, 48, 64]
  crop: 128
  augment: {zoom: 1.3}
train: {max_steps: 300, batch_size: 6}
optimizer:
  lr: 6.0e-3
  lr_by_name: {probe: 1.5e-3}
eval: {every_epochs: null}
checkpoint: {every_epochs: 10}
