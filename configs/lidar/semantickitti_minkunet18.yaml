# MinkUNet-18, and the training setting that the other published voxel presets share. Batches are for two GPUs.
task_class: funcs.lidar.task.LidarTask
precision: auto
task:
  label_smoothing: 0.1
train: {epochs: 36, batch_size: 32, clip_norm: 10, sync_batch_norm: true, num_workers: 8}
optimizer: {name: sgd, lr: 0.02, lr_per_sample: true, momentum: 0.9, nesterov: true, weight_decay: 0.0001}
schedule: {name: cosine, warmup_epochs: 1, min_factor: 0.00001}
checkpoint: {best_metric: val/miou}
