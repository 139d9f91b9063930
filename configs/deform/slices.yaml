# deform/small, trained for a fixed image of which only a few slices exist. Name them in pairs.csv's fixed_mask.
base: deform/small
train:
  max_steps: 300
task:
  diffusion:
    every: 2
    conditions: {slice: 3.0, downsample: 0.0, adding: 0.0, uncon: 0.0}
  registration:
    conditions: {none: 2.0, slice: 3.0, slice1: 1.0, downsample: 0.0}
  inference:
    stages: [network, deformable]  # a few slices do not settle a pose, so the images must lie alike
