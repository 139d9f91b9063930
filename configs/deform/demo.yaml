# Drawn 2D chest sections with captions: all three objectives in about two minutes on a CPU, with no download.
task_class: funcs.deform.task.DeformTask
train:
  max_steps: 400
  steps_per_epoch: 200
  batch_size: 8
optimizer:
  name: adam
  lr: 3.0e-3
  betas: [0.9, 0.99]
  weight_decay: 0
schedule:
  warmup_steps: 10
task:
  phantoms: 240
  grid: {shape: [64, 64]}
  augmentation: {rotate: false, permute: false, flip: false}
  text: {file: captions.npz}
  network: {widths: [16, 24, 32], blocks: 1, passes: 1, patch: 2}
  diffusion: {clip_norm: 0.2}
  contrastive: {loss: info_nce, clip_norm: 0.2}
  registration:
    steps: 3
    gradient_steps: 2
    gain: 6.0
    mse_weight: 4.0
    conditions: {none: 12.0}
  network_steps: 6
  variants: {count: 7, batch_size: 7}
