task_class: examples.text_buckets.Halves
train: {epochs: 4, batch_size: 16}
optimizer: {lr: 0.05}
checkpoint: {best_metric: auroc}
