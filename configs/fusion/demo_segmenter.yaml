# The small 2D network that fusion/demo trains for itself, and whose errors it then has to overcome.
base: segmentation/unet
task:
  class_names: [grass, road, building, tree, pole]
  class_weights: [1, 1, 1, 1.5, 4]  # unweighted, it never predicts a pole in degraded photos
  widths: [8, 16, 32]
  crop: 64
  augment: {zoom: 1.0, flip: true, brightness: 0.0, contrast: 0.0}
train: {max_steps: 600, batch_size: 8}
optimizer: {lr: 1.0e-2}
eval: {every_epochs: null}
checkpoint: {every_epochs: 2, keep: 1}
log: {every_steps: 100, trackers: []}
