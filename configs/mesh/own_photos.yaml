# SAT-HMR on DINOv2-small with the open body, for your own set: <task.root>/train.jsonl, as `mesh labels` writes it.
base: mesh/paper_small
task:
  body: anny
  train_sets: [train]
  eval_sets: []
  model:
    input_size: 672
train:
  batch_size: 8
  micro_batch_size: 2
  num_workers: 2
optimizer:
  lr: 2.0e-4
checkpoint:
  best_metric: null
