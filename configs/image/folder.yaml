# Classify your own images with a small CNN trained from scratch (task.root=FOLDER).
task_class: funcs.image.task.ClassifyTask
train:
  epochs: 80
  batch_size: 32
  cpu_workers: 1
optimizer:
  lr: 3e-3
  weight_decay: 0.05
  decay_norms_and_biases: false
schedule:
  warmup_fraction: 0.05
checkpoint:
  every_epochs: 10
  best_metric: accuracy
eval:
  every_epochs: 10
  batch_size: 64
infer:
  batch_size: 64
  num_workers: 1
