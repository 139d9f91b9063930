# Cylinder3D on a 480 x 360 x 32 grid, as OpenPCSeg trains it.
base: lidar/semantickitti_minkunet18
task:
  model: {name: cylinder3d}
  label_smoothing: 0.0
train: {batch_size: 24}
