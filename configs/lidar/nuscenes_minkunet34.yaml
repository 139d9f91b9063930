# The SemanticKITTI setting carried over to nuScenes' 32-beam sensor. OpenPCSeg publishes none for it.
base: lidar/semantickitti_minkunet34
task:
  dataset: nuscenes
  range_image: {rows: 32, columns: 1024, top: 10, bottom: -30}
  augment: {lasermix_span: [10, -30]}
