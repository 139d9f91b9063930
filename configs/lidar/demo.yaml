# A small MinkUNet on simulated street scans. Nothing to download.
task_class: funcs.lidar.task.LidarTask
task:
  dataset: simulated
  model: {name: minkunet, depth: 10, width: 0.25, standardise: true}
  features: [z, radius, intensity]
  voxel_size: 0.2
  augment: {sector_degrees: 180}
train: {epochs: 3, batch_size: 2, clip_norm: 10, cpu_workers: 1}
optimizer: {name: adamw, lr: 0.01}
schedule: {name: cosine, warmup_fraction: 0.05}
checkpoint: {best_metric: val/miou}
