# As fusion/scenes, with the MLP in place of the Transformer.
base: fusion/scenes
task: {model: mlp}
optimizer: {lr: 1.0e-3}
