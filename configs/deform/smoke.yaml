# The demo cut to seconds, for tests.
base: deform/demo
train:
  max_steps: 6
  steps_per_epoch: null
  batch_size: 4
  num_workers: 0
schedule:
  warmup_steps: 1
task:
  phantoms: 18
  grid: {shape: [16, 16]}
  augmentation: {rotate: true, permute: true, flip: true}
  network: {widths: [4, 8], patch: 1}
  diffusion: {control_grid: 16}
  registration: {steps: 2, gradient_steps: 1}
  inference:
    network_steps: 2
    refine: {steps: 2}
    variants: {count: 2}
