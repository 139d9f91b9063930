# Classify your own images by fine-tuning a transformers backbone (task.root=FOLDER).
base: image/folder
task:
  backbone: facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056
  image_size: 140
  augment: {min_area: 0.5}
train:
  epochs: 3
  batch_size: 16
  clip_norm: 1.0
optimizer:
  lr: 2e-3
  lr_by_name: {backbone: 5e-6}
schedule:
  warmup_fraction: 0.1
checkpoint:
  every_epochs: 1
eval:
  every_epochs: 3
  batch_size: 32
infer:
  batch_size: 16
