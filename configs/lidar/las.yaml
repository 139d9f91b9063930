# Airborne or mobile LAS/LAZ surveys with ASPRS classes. task.root holds them loose, or in train/ and val/.
task_class: funcs.lidar.task.LidarTask
task:
  dataset: las
  ignore_unknown: true # vendor codes are named in the log and left out; list them in task.classes to learn them
  model: {name: minkunet, depth: 10, width: 0.5, standardise: true}
  features: [z, intensity, return_number, number_of_returns]
  voxel_size: 0.4
  las: {tile: 30, overlap: 4}
  augment: {lasermix: 0, polarmix: 0} # both assume a sensor at the origin
train: {epochs: 20, batch_size: 2, clip_norm: 10}
optimizer: {name: adamw, lr: 0.004}
schedule: {name: cosine, warmup_fraction: 0.05}
eval: {every_epochs: 5}
checkpoint: {best_metric: val/miou}
