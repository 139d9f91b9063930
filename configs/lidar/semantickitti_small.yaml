# A small MinkUNet for a CPU and a handful of scans; it uses whichever sequences task.root holds.
task_class: funcs.lidar.task.LidarTask
task:
  allow_missing_sequences: true
  model: {name: minkunet, depth: 10, width: 0.375, standardise: true}
  features: [x, y, z, radius, intensity]
  # A coarse voxel near the sensor holds dozens of points: use them all, and let it count for as many.
  voxel_size: 0.2
  voxel_pooling: mean_and_spread
  weigh_by_points: true
  # Trained on a few streets, the network calls most flat ground road.
  class_weights: {road: 0.2}
  # Augmentation is mild, because a short run relies on the road lying along x and a kerb's height below the sensor.
  augment: {sector_degrees: 60, yaw_degrees: 20, scale: [0.98, 1.02], shift: 0.02, lasermix: 0.2, polarmix: 0.5}
train: {max_steps: 900, steps_per_epoch: 150, batch_size: 4, clip_norm: 10, cpu_workers: 1}
optimizer: {name: adamw, lr: 0.006}
schedule: {name: cosine, warmup_fraction: 0.03}
checkpoint: {best_metric: val/miou}
