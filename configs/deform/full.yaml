# The full-size setting, for GPUs: 128³ volumes from task.root. The losses are DRDM's and OmniMorph's.
task_class: funcs.deform.task.DeformTask
precision: auto
train:
  max_steps: 200000
  steps_per_epoch: 1000
  batch_size: 4
  num_workers: 4
optimizer:
  name: adam
  lr: 1.0e-4
  weight_decay: 0
schedule:
  name: constant
eval:
  every_epochs: 5
task:
  diffusion: {clip_norm: null, softening: 0.0, null_condition: blank}
  contrastive: {loss: cosine}  # a device's one or two samples give InfoNCE no negatives
