# One labelled template on a CPU, for scans of the template's own contrast: task.image=FILE task.label=FILE.
base: volume/template_gpu
task:
  plan: {whole_volumes: false, patch: [32, 32, 32], placement: align_top, max_side: 120, shading: 0.05}
  model: {widths: [8, 16, 32, 64]}
  loss: {mse: 0, pooled_dice: true}
  augment:
    # A short run cannot learn every contrast and light, so they stay near those of real scans.
    simulate_modality: 0
    gamma: 0.3
    sharpen: 0.5
    low_resolution: 0.05
    truncation: 0.1
    noise_level: 0.12
    ambient: 0.3
    ambient_level: 0.2
    diffuse_level: 0.4
    specular_level: 0.4
    bias_field: 0.5
    gain: 0.3
    zero_background: 0.05
    stamping: 0.7
    texture: 0.3
    shift: 0.1
    scale: 0.2
    aspect: 0.1
  inference: {mask_opening: 0.25, window_batch: 4}
train:
  max_steps: 3000
  steps_per_epoch: 250
  batch_size: 2
  micro_batch_size: null
  num_workers: 1
optimizer: {name: adamw, lr: 8.0e-3, weight_decay: 0.01}
schedule: {name: linear, warmup_steps: 30}
eval: {every_epochs: null}
