# Tell discs from boxes in synthetic pictures: segmentation with no data.
base: segmentation/unet
task:
  demo_photos: 256
  class_names: [background, disc, box]
  widths: [8, 16, 32, 48]
  crop: 64
  augment: {zoom: 1.2, flip: true}
train: {epochs: 20, cpu_workers: 1}
optimizer: {lr: 8.0e-3}
