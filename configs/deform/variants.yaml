# A network that only makes variants, of small 3D crops from task.root, in three minutes on a CPU.
base: deform/small
train:
  max_steps: 800
  steps_per_epoch: 200
task:
  diffusion:
    blind_probability: 0.0
    conditions: {none: 0.0, adding: 0.0, downsample: 0.0, slice: 0.0, slice1: 0.0, uncon: 1.0}
  registration: {every: 0}
  inference:
    action: augment
    variants: {steps: 16}
