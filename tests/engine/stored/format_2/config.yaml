task_class: "tests.support.toy.ToyTask"
name: toy
seed: 0
deterministic: false
precision: null
task:
  root: null
  size: 23
  eval_size: 101
  width: 16
  dropout: 0.2
  augment: true
  batch_norm: false
  mixed: false
  streamed: false
  three_objectives: false
train:
  epochs: 4
  max_steps: null
  steps_per_epoch: null
  batch_size: 10
  micro_batch_size: 3
  num_workers: null
  cpu_workers: 0
  prefetch: 2
  clip_norm: null
  ema_decay: 0.9
  init_from: null
  init_strict: true
  compile: false
  compile_options: {}
  activation_checkpointing: []
  tf32: true
  cudnn_benchmark: true
  sync_batch_norm: false
  sharded: false
  shard_modules: []
  reshard_after_forward: true
  max_minutes: null
  max_skipped_updates: 5
  max_skipped_samples: 0
optimizer:
  name: adamw
  lr: 0.02
  lr_per_sample: false
  lr_by_name: {}
  frozen: []
  weight_decay: 0.01
  decay_norms_and_biases: true
  betas:
  - 0.9
  - 0.999
  eps: 0.001
  momentum: 0.9
  nesterov: true
schedule:
  name: cosine
  warmup_steps: 2
  warmup_epochs: 0.0
  warmup_fraction: 0.0
  min_factor: 0.0
  power: 0.9
  milestones: []
  gamma: 0.1
  start_divisor: 25.0
  end_divisor: 100.0
checkpoint:
  every_steps: 2
  every_epochs: 1
  every_minutes: 15.0
  keep: 100
  share_frozen: false
  mirror: null
  best_metric: accuracy
  best_mode: null
eval:
  every_steps: null
  every_epochs: 2
  first_epoch: 0
  sets: null
  batch_size: 16
  max_samples: null
  num_workers: null
  distributed: true
  patience: null
  min_improvement: 0.0
infer:
  distributed: true
  num_workers: null
  batch_size: null
log:
  every_steps: 1
  trackers: []
  histograms: false
record:
  format_version: 2
  overridden:
    "train.ema_decay": nothing
    "optimizer.eps": nothing
  chosen:
  - "checkpoint.best_metric"
  - "checkpoint.every_steps"
  - "checkpoint.keep"
  - "eval.batch_size"
  - "eval.every_epochs"
  - "log.every_steps"
  - "log.trackers"
  - "optimizer.eps"
  - "optimizer.lr"
  - "schedule.warmup_steps"
  - "train.batch_size"
  - "train.ema_decay"
  - "train.epochs"
  - "train.micro_batch_size"
  private: {}
