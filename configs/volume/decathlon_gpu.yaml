# nnU-Net's full-size schedule on a Decathlon or nnU-Net folder, for a GPU: task.root=FOLDER.
task_class: funcs.volume.task.VolumeTask
precision: auto
task:
  cache_gb: 4
  model: {widths: [32, 64, 128, 256, 320, 320]}
train:
  max_steps: 250000
  steps_per_epoch: 250
  batch_size: 2
  clip_norm: 12
  num_workers: 8
optimizer: {name: sgd, lr: 1.0e-2, momentum: 0.99, weight_decay: 3.0e-5, decay_norms_and_biases: false}
schedule: {name: polynomial, power: 0.9}
checkpoint: {every_epochs: 10}
eval: {every_epochs: 100, batch_size: 1, num_workers: 0}
