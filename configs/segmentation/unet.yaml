# Semantic segmentation of your own images/ and masks/ with a small U-Net. Pass task.root=FOLDER.
task_class: funcs.segmentation.task.SegmentTask
train: {epochs: 100, batch_size: 8}
optimizer: {lr: 2.0e-3, weight_decay: 0.05, decay_norms_and_biases: false}
schedule: {warmup_fraction: 0.05}
eval: {every_epochs: 5, batch_size: 1}
infer: {batch_size: 4}
checkpoint: {every_epochs: 5, best_metric: miou}
