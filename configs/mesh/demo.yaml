# A short run of mesh/synthetic: a few minutes on a CPU, no download. Not a model for real photos.
base: mesh/synthetic
task:
  synthetic:
    eval_scenes: 100
train:
  max_steps: 600
  steps_per_epoch: 200
