# As fusion/scenes, but views are weighted by their six cues alone, without their class scores.
base: fusion/scenes
task: {use_logit_features: false}
