# Synthetic villages, a 2D network trained on some and fusion on others: the whole way from nothing, in minutes.
base: fusion/scenes
task:
  class_names: [grass, road, building, tree, pole]
  demo: {degraded: true}
  prepare:
    occlusion: points  # the scans have walls, and are denser than the photos
    cell_pixels: 2  # the photos are only 96×72
    points_per_file: 1024
    sample_points: 7500
train: {epochs: 12, batch_size: 2}
eval: {every_epochs: 4}
