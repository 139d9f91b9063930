"""BlazePose as it runs in PyTorch here, against Google's own runtime. Fails if a landmark is 0.05 px off.

python -m benchmarks.mesh_blazepose PHOTO

Needs `stepkeel mesh fetch` and `pip install ai-edge-litert`. The photo should be a square around one person.
"""

import sys

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from data.mesh.tflite_files import read_tflite
from funcs.mesh.photo.blazepose import LANDMARKS, SIZE
from funcs.mesh.photo.fetch import SHA256, default_folder
from models.mesh.tflite_graph import Graph


def main(photo):
    pixels, worst = np.asarray(Image.open(photo).convert("RGB").resize((SIZE, SIZE)), np.float32)[None] / 255, 0
    for name in SHA256:
        graph, reference = Graph(**read_tflite(default_folder() / name)), Interpreter(str(default_folder() / name))
        reference.allocate_tensors()
        reference.set_tensor(graph.source, pixels)
        reference.invoke()
        results = graph(torch.from_numpy(pixels).permute(0, 3, 1, 2), range(len(graph.results)))
        points, _, mask, heatmaps, _ = (
            np.abs(ours.movedim(1, -1).numpy() - reference.get_tensor(number))
            for ours, number in zip(results, graph.results, strict=True)
        )
        off = points.reshape(LANDMARKS, -1)[:, :2].max()
        print(f"{name}: landmarks within {off:.4f} px, heatmap logits {heatmaps.max():.4f}, mask {mask.max():.4f}")
        worst = max(worst, off)
    return bool(worst > 0.05)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
