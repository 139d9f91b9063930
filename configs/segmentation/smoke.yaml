# Segmentation in seconds, for tests.
base: segmentation/demo
task: {demo_photos: 12, widths: [4, 8], crop: 32, tile: 48}
train: {max_steps: 6, batch_size: 4, num_workers: 0}
eval: {every_epochs: 1}
checkpoint: {every_epochs: 1}
