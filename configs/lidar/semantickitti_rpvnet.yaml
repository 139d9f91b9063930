# Our own layout of RPVNet's three branches, at the size and schedule of OpenPCSeg's. Its weights do not load.
base: lidar/semantickitti_minkunet18
task:
  model: {name: rpvnet, depth: 34, width: 1.75}
  range_image: {rows: 64, columns: 2048}
  label_smoothing: 0.0
train: {batch_size: 8}
