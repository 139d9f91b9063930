# SAT-HMR as published: DINOv2-base at 1288 px on six datasets. Needs GPUs, task.root and task.smpl_dir.
task_class: funcs.mesh.task.MeshTask
precision: auto
task:
  body: smpl
  pretrained: facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415
  train_sets: [agora_train, bedlam_train_6fps, coco_train, mpii_train, crowdpose_train, h36m_train]
  eval_sets: [agora_validation]
  scoring:
    set_thresholds: {agora_validation: 0.5, agora_test: 0.5, bedlam_validation_6fps: 0.5}
train:
  epochs: 60
  batch_size: 48  # 6 on each of 8 devices; fewer devices accumulate
  micro_batch_size: 6
  num_workers: 8
  clip_norm: 1.0
optimizer:
  lr: 4.0e-5
  weight_decay: 1.0e-4
  lr_by_name:  # everything that DINOv2 initialises
    encoder.*blocks: 2.0e-5
    encoder.*_embedding: 2.0e-5
    encoder.norm: 2.0e-5
    encoder.position_table: 2.0e-5
    encoder.class_token: 2.0e-5
schedule:
  name: cosine
checkpoint:
  every_minutes: 30
  best_metric: nmje
  best_mode: min
