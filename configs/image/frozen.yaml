# Classify your own images with a linear head on frozen DINOv2-small features, computed once (task.root=FOLDER).
base: image/folder
task:
  backbone: facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056
  freeze_backbone: true
  image_size: 140
train:
  epochs: 20
  cpu_workers: 0
optimizer:
  lr: 3e-4
checkpoint:
  every_epochs: 20
eval:
  every_epochs: 20
infer:
  batch_size: 16
