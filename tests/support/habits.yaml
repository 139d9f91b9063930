task_class: tests.support.habits.Habit
train: {max_steps: 12, batch_size: 8}
optimizer: {name: sgd, lr: 0.1, nesterov: false, weight_decay: 0}
schedule: {name: constant}
checkpoint: {every_steps: 3}
log: {trackers: []}
