# Meshes from real photos and videos, on a CPU and with no training. Run `stepkeel mesh fetch` once.
task_class: funcs.mesh.photo.task.PhotoTask
eval:
  batch_size: 1
