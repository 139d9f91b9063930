base: moons.yaml
task_class: examples.mean_teacher.MeanTeacher
train: {epochs: 10}
