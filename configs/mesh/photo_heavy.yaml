# mesh/photo with the larger keypoint model and a longer search: the most accurate, and several times slower.
base: mesh/photo
task:
  detector:
    size: 700
  keypoints:
    model: blazepose_heavy
    looks: 12
