# DRDM's own network and setting for 2D cardiac MR: that of `stepkeel deform import_checkpoint`, or to train on a GPU.
base: deform/full
task:
  grid: {shape: [256, 256]}
  intensity_percentiles: [0, 100]
  network: {architecture: drdm}
  diffusion:
    scale: 2.0
    blind_probability: 0.0
    conditions: {none: 0.0, adding: 0.0, downsample: 0.0, slice: 0.0, slice1: 0.0, uncon: 1.0}
  registration: {every: 0}
  inference:
    action: augment
    variants: {strength: 48}
