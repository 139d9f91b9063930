# Six steps through every code path, for tests. It learns nothing.
base: mesh/demo
task:
  threshold: 0.01  # about the untrained confidence, so that there are people to score and draw
  any_picture: true
  model:
    input_size: 112
    encoder_width: 16
    encoder_depth: 2
    encoder_heads: 2
    decoder_width: 16
    decoder_heads: 2
    feedforward_width: 16
    queries: 4
  denoising:
    groups: 2
    show_parameters: true
  augment:
    enabled: true
  synthetic:
    train_scenes: 12
    eval_scenes: 5
    empty_share: 0.25
  scoring:
    pictures: 1
train:
  max_steps: 6
  steps_per_epoch: 3
  batch_size: 4
  num_workers: 0
schedule:
  warmup_steps: 2
eval:
  batch_size: 2
