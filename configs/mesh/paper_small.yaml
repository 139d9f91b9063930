# The paper's setting on DINOv2-small, for less memory. The paper has no such model.
base: mesh/paper
task:
  pretrained: facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056
  model:
    encoder_width: 384
    encoder_heads: 6
    decoder_width: 384
