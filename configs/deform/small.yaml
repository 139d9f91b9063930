# Small 3D crops from task.root, such as the Decathlon's hippocampus, in under 30 minutes on two cores.
task_class: funcs.deform.task.DeformTask
train:
  max_steps: 600
  steps_per_epoch: 150
  batch_size: 2
  cpu_workers: 1
optimizer:
  name: adam
  lr: 1.5e-3
  betas: [0.9, 0.99]
  weight_decay: 0
schedule:
  warmup_steps: 10
eval:
  every_epochs: 4
task:
  grid: {shape: [24, 32, 24], spacing: 2.0}
  align: grid_centre
  # Crops of one organ share an orientation, and a short run is better spent on that one.
  augmentation: {rotate: false, permute: false, flip: false, window: false, gain: false}
  network: {widths: [16, 32], blocks: 1, passes: 1, patch: 2}
  diffusion: {control_grid: 32, blind_probability: 0.3}
  registration:
    batch_share: 1.0  # PyTorch's fast CPU convolutions need two samples
    steps: 3
    gradient_steps: 3
    gain: 6.0
    window: 5
    conditions: {none: 27.0}
  inference:
    network_steps: 6
    refine: {window: 5}
    variants: {count: 8}
