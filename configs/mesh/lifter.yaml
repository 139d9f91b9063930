# The lifter of mesh/photo, from a folder of motion capture (task.root): minutes on a CPU, and no photos.
task_class: funcs.mesh.lifter.task.LifterTask
train:
  max_steps: 2500
  steps_per_epoch: 2000
  batch_size: 256
  clip_norm: 1.0
optimizer:
  lr: 2.0e-3
  betas: [0.9, 0.98]
  weight_decay: 0.05
  decay_norms_and_biases: false
schedule:
  name: linear
  warmup_steps: 100
log:
  every_steps: 200
