task_class: examples.simclr.SimClr
train: {epochs: 8, batch_size: 64, micro_batch_size: 32}
optimizer: {lr: 0.01}
