task_class: examples.lora.Lora
train: {epochs: 3, batch_size: 8, clip_norm: 1}
optimizer: {lr: 2e-3, weight_decay: 0}
schedule: {name: linear}
checkpoint: {share_frozen: true, best_metric: loss}
