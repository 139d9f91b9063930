# CENet on 64 x 512 range images with OpenPCSeg's range-view schedule. The batch size is our choice.
task_class: funcs.lidar.task.LidarTask
precision: auto
task:
  model: {name: cenet}
train: {epochs: 50, batch_size: 16, clip_norm: 10, sync_batch_norm: true, num_workers: 8}
optimizer: {name: adamw, lr: 0.0025, weight_decay: 0.01, eps: 0.000005}
schedule: {name: one_cycle, warmup_fraction: 0.2, start_divisor: 25, end_divisor: 100}
checkpoint: {best_metric: val/miou}
