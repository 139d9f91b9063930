# MinkUNet-34 at width 1.6, OpenPCSeg's best SemanticKITTI model.
base: lidar/semantickitti_minkunet18
task:
  model: {depth: 34, width: 1.6}
  label_smoothing: 0.0
train: {batch_size: 24}
