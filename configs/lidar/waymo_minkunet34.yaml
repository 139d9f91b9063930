# The SemanticKITTI setting carried over to converted Waymo frames, both returns joined.
base: lidar/semantickitti_minkunet34
task:
  dataset: waymo
  features: [x, y, z, intensity, elongation]
  range_image: {top: 2.4, bottom: -17.6}
  augment: {lasermix_span: [0, -17.6]}
