task_class: examples.moons.Moons
task: {width: 64}
train: {epochs: 5, batch_size: 50}
optimizer: {lr: 0.05}
checkpoint: {best_metric: accuracy}
