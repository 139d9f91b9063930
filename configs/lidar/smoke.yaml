# The demo cut down to seconds, for tests.
base: lidar/demo
task:
  model: {width: 0.125, dropout: 0.1}
  voxel_size: 0.4
  simulation: {train_scans: 6, val_scans: 3, rings: 16, columns: 64}
train: {max_steps: 6, num_workers: 0}
