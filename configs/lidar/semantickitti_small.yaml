# A small MinkUNet for a CPU and a handful of scans; it uses whichever sequences task.root holds.
task_class: funcs.lidar.task.LidarTask
task:
  dataset: semantickitti
  allow_missing_sequences: true
  model: {name: minkunet, depth: 10, width: 0.375, standardise: true}
  features: [x, y, z, radius, intensity]
  voxel_size: 0.15
  # Four narrow sectors vary more than one whole scan does, at half the cost. The small yaw leaves the road along x,
  # which a few scans cannot afford to forget.
  augment: {sector_degrees: 45, yaw_degrees: 20}
train: {max_steps: 800, steps_per_epoch: 200, batch_size: 4, clip_norm: 10}
optimizer: {name: adamw, lr: 0.006}
schedule: {name: cosine, warmup_fraction: 0.03}
checkpoint: {best_metric: val/miou}
