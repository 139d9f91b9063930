# The demo in a few seconds, with every kind of augmentation, for tests.
base: volume/demo
task:
  millimetres: 8
  plan: {patch: [16, 16, 16]}
  model: {widths: [4, 8, 8]}
  augment: {simulate_modality: 0.5, occlusion: 0.5, mirror_axes: [x]}
  inference: {overlap: 0.25, postprocess: mask}
train:
  max_steps: 6
  steps_per_epoch: 3
  batch_size: 2
schedule: {warmup_steps: 2}
