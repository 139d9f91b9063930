# GridNet-HD (CC BY 4.0): split.json and its zones. Scores come from a run of fusion/gridnet_hd_segmenter.
base: fusion/scenes
task:
  class_names: [pylon, conductor, structural cable, insulator, high vegetation, low vegetation,
                herbaceous vegetation, rock and soil, road, water, building]
  train_limit_files: 1000
  randomize_train_limit_each_epoch: true
  prepare:
    cameras: pose/cameras_pose.txt
    calibration: pose/camera_calibration.xml
    label_field: ground_truth
    label_ids: [[0, 1, 2, 3, 4], [5], [6, 7], [8, 9, 10, 11], [14], [15], [16], [17, 18], [19], [20], [21]]
    sample_points: 2000000  # 0.8 GB of batch files for a zone; inference on a zone labels every point
