# Learn to fuse the views of your own labelled scenes. Pass task.root=FOLDER, of scenes or of batch files.
task_class: funcs.fusion.task.FusionTask
seed: 42
train: {epochs: 20, batch_size: 1}  # in files
optimizer: {lr: 3.0e-3, weight_decay: 0.01}
schedule: {name: cosine, warmup_fraction: 0.05}
checkpoint: {best_metric: val/miou}
