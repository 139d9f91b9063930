# Airborne surveys with ASPRS classes. task.root holds them loose, or in train/ and val/.
task_class: funcs.lidar.task.LidarTask
task:
  dataset: las
  ignore_unknown: true # vendor codes are named in the log and left out; list them in task.classes to learn them
  model: {name: pointunet, depth: 10, width: 0.25}
  features: [intensity, has_earlier_return, has_later_return] # the network adds heights and local shape
  voxel_size: 0.5
  augment:
    lasermix: 0 # both mixes assume a sensor at the origin
    polarmix: 0
    scale: [0.8, 1.3]
    shift: 0.01
  class_weights: {unclassified: 0.4} # it is whatever a survey's makers left over, and differs most between surveys
# Enough for a few hectares. Raise epochs with more data.
train: {epochs: 6, steps_per_epoch: 200, batch_size: 4, clip_norm: 10, cpu_workers: 1}
optimizer: {name: adamw, lr: 0.006, weight_decay: 0.05}
schedule: {name: cosine, warmup_fraction: 0.05}
checkpoint: {best_metric: val/miou}
