# Trains on ScribbleKITTI's sparse labels and validates on SemanticKITTI's full ones.
base: lidar/semantickitti_minkunet34
task:
  dataset: scribblekitti
  model: {width: 1.0}
  label_smoothing: 0.1
