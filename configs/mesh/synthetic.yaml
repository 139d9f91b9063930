# A tiny SAT-HMR on rendered mannequins, in under 20 minutes on two cores. Not a model for real photos.
task_class: funcs.mesh.task.MeshTask
task:
  threshold: 0.4
  model:
    input_size: 168
    encoder_width: 64
    encoder_depth: 3
    encoder_heads: 4
    early_blocks: 1
    small_threshold: 0.7
    decoder_width: 64
    decoder_depth: 2
    feedforward_width: 128
    queries: 6
  denoising:
    groups: 1
    show_parameters: false
  loss:
    confs: 20
    betas: 0.5
    j3ds: 20
    j2ds: 20
  augment:
    enabled: false  # no scene is seen twice
train:
  max_steps: 4000
  steps_per_epoch: 500
  batch_size: 16
  cpu_workers: 1  # rendering a batch takes over half as long as learning from it
  clip_norm: 1.0
optimizer:
  lr: 2.0e-3
  betas: [0.9, 0.95]
schedule:
  name: linear
  warmup_steps: 40
eval:
  every_epochs: 4
  batch_size: 32
log:
  every_steps: 50
