# UNet Studio's full-size training on one labelled template, for a GPU: task.image=FILE task.label=FILE.
task_class: funcs.volume.task.VolumeTask
precision: auto
task:
  plan: {normalisation: otsu, whole_volumes: true}
  loss: {mse: 1, pooled_dice: false}
  augment:
    # One template shows one contrast and one background, so all others are simulated.
    simulate_modality: 1
    gamma: 0
    low_resolution: 0.5
    truncation: 0.25
    noise: 0.5
    noise_level: 0.2
    ambient: 0.5
    diffuse: 0.5
    specular: 0.5
    gain: 0
    zero_background: 0.25
    stamping: 0.5
    texture: 0.5
    skip_warp: 0
    lens: 0.1
    perspective: 0.05
    shift: 0.2
    rotation: 0.2
    aspect: 0.25
  inference: {postprocess: mask}
train:
  max_steps: 10000
  steps_per_epoch: 100
  batch_size: 32
  micro_batch_size: 1
  clip_norm: 12
  num_workers: 8
optimizer: {name: sgd, lr: 1.0e-3, momentum: 0.99, weight_decay: 3.0e-5, decay_norms_and_biases: false}
schedule: {name: polynomial, power: 0.9}
eval: {batch_size: 1, num_workers: 0}
