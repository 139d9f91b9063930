# Label a cloud with no 3D labels and no training: --mode infer. Also takes task.rule=log_mean or vote.
base: fusion/scenes
task: {rule: mean}
