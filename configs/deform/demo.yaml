# Drawn 2D chest sections with captions: all three objectives in under three minutes on a CPU, with no download.
task_class: funcs.deform.task.DeformTask
train:
  max_steps: 500
  steps_per_epoch: 250
  batch_size: 8
  cpu_workers: 1
optimizer:
  name: adam
  lr: 1.5e-3
  betas: [0.9, 0.99]
  weight_decay: 0
schedule:
  warmup_steps: 10
task:
  phantoms: 240
  grid: {shape: [32, 32]}
  augmentation: {rotate: false, permute: false, flip: false}
  text: {file: captions.npz}
  network: {widths: [24, 32], blocks: 1, passes: 1, patch: 2}
  diffusion:
    control_grid: 32
    blind_probability: 0.2
    conditions: {uncon: 15.0}  # variants are made without a condition, which is also the slowest to learn
  contrastive: {clip_norm: 0.2}
  registration:
    steps: 3
    gain: 6.0
    window: 5
    mse_weight: 4.0
    conditions: {none: 12.0}
  inference:
    network_steps: 6
    refine: {steps: 30}
    variants: {count: 7, batch_size: 7}
