task_class: examples.gan.Gan
train: {epochs: 20, batch_size: 50}
optimizer: {lr: 0.005}
eval: {every_epochs: 5}
checkpoint: {every_epochs: 5}
