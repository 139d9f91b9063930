# The 2D network for fusion/gridnet_hd, trained on the zones' images/ and masks/. Pass task.root=FOLDER.
base: segmentation/finetune
precision: auto
task:
  class_names: [pylon, conductor, structural cable, insulator, high vegetation, low vegetation,
                herbaceous vegetation, rock and soil, road, water, building]
  label_ids: [[0, 1, 2, 3, 4], [5], [6, 7], [8, 9, 10, 11], [14], [15], [16], [17, 18], [19], [20], [21]]
  upright: false
  scale: 0.5
  augment: {flip: true}
