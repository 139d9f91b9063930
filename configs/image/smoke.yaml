# Seconds-long check that the classification recipe runs.
base: image/digits
task:
  widths: [4, 8]
train:
  max_steps: 6
  batch_size: 8
  num_workers: 0
eval:
  max_samples: 21
  batch_size: 4
