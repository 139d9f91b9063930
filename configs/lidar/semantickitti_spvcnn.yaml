# SPVCNN on the MinkUNet-18 trunk, as OpenPCSeg trains it.
base: lidar/semantickitti_minkunet18
task:
  model: {name: spvcnn}
