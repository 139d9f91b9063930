# UNet Studio's full-size training on one labelled template, for a GPU: task.image=FILE task.label=FILE.
task_class: funcs.volume.task.VolumeTask
task:
  plan: {normalisation: otsu, whole_volumes: true}
  inference: {postprocess: mask}
train:
  max_steps: 10000
  steps_per_epoch: 100
  batch_size: 32
  micro_batch_size: 1
  clip_norm: 12
  num_workers: 8
optimizer: {name: sgd, lr: 1.0e-3, momentum: 0.99, weight_decay: 3.0e-5, decay_norms_and_biases: false}
schedule: {name: polynomial, power: 0.9}
eval: {batch_size: 1, num_workers: 0}
