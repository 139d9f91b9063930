# Registers the pairs of a pairs.csv, 2D or 3D, in any contrasts. Nothing is trained, and no checkpoint is needed.
task_class: funcs.deform.task.DeformTask
task:
  inference:
    stages: [rigid, affine, deformable]
