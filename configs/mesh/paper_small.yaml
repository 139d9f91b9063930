# The paper's setting on DINOv2-small, for less memory. The paper has no such model.
base: mesh/paper
task:
  pretrained: facebook/dinov2-small
  model:
    encoder_width: 384
    encoder_heads: 6
    decoder_width: 384
