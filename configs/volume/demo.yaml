# Demo: grey and white matter from the skull-stripped brain template that ships in nilearn.
base: volume/template
task_class: funcs.volume.demo.DemoTask
task:
  millimetres: 3
  class_names: [grey_matter, white_matter]
  inference: {postprocess: argmax}  # the labels have no fluid class, so a solid mask would call the ventricles tissue
train:
  max_steps: 300
  steps_per_epoch: 100
