# Fusion in seconds, for tests.
base: fusion/demo
task:
  transformer: {width: 8, layers: 1, heads: 2, feed_forward: 8}
  demo:
    segmenter_scenes: 1
    train_scenes: 3
    val_scenes: 3
    test_scenes: 3
    photos: 3
    points: 800
    segmenter_overrides: [train.max_steps=2, train.batch_size=2, "task.widths=[4,8]", eval.max_samples=1]
  prepare: {points_per_file: 400, sample_points: 400}
train: {max_steps: 6, batch_size: 2}
eval: {every_epochs: 1}
