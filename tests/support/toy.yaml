# 23 samples in batches of 10: steps of 4, 4 and 1 micro-batches, which 2 and 3 ranks cannot share evenly.
task_class: tests.support.toy.ToyTask
train: {epochs: 4, batch_size: 10, micro_batch_size: 3}
optimizer: {lr: 0.02}
schedule: {warmup_steps: 2}
checkpoint: {every_steps: 2, keep: 100, best_metric: accuracy}
eval: {every_epochs: 2, batch_size: 16}
log: {every_steps: 1, trackers: []}
