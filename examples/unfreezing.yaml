base: moons.yaml
task_class: examples.unfreezing.Unfreezing
optimizer: {lr_by_name: {"0": 0.01, "2": 0.02}}
