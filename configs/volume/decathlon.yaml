# A Decathlon or nnU-Net folder on a CPU: task.root=FOLDER.
base: volume/decathlon_gpu
task:
  cache_gb: 1
  plan: {patch_voxels: 50000}
  model: {widths: [8, 16, 32, 64], norm: bnorm}
  augment: {gamma: 0.15, low_resolution: 0, distortion: 0, shift: 0.05, rotation: 0.15, scale: 0.1, aspect: 0.05}
train:
  max_steps: 1500
  num_workers: 0
optimizer: {name: adamw, lr: 1.0e-2, weight_decay: 0.01}
schedule: {name: linear, warmup_steps: 50}
checkpoint: {every_epochs: 1}
eval: {every_epochs: null}
