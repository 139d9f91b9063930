"""Forward time of the scale-adaptive network against the dense one: base encoder, 1288×728, random weights.

    python -m benchmarks.mesh_speed [--repeats N]

The scale map is fixed, so that 10% of the cells are split and 80% are pooled. Fails under 5×.
"""

import argparse
import sys
import time

import torch

from models.mesh.architecture import CELL, Architecture
from models.mesh.network import SatHmr

HEIGHT, WIDTH = 728, 1288


def routing_map():
    """A fifth of the 2×2 groups hold people: small ones in two cells, large ones in the other two."""
    rows, columns = HEIGHT // CELL // 2, WIDTH // CELL // 2
    person = (torch.randperm(rows * columns) < round(0.2 * rows * columns)).view(rows, columns).float()
    scale = torch.tensor([[0.2, 0.8], [0.2, 0.8]]).repeat(rows, columns)
    return torch.stack([person.kron(torch.ones(2, 2)), scale], -1)[None]


@torch.inference_mode()
def measure(scale_adaptive, repeats, device):
    """The least wall and CPU seconds of a forward pass, and its tokens per level."""
    model = SatHmr(Architecture(scale_adaptive=scale_adaptive)).to(device).eval()
    images = torch.randint(256, (1, 3, HEIGHT, WIDTH), dtype=torch.uint8, device=device)
    sizes, routing = torch.tensor([[HEIGHT, WIDTH]], device=device), routing_map().to(device)
    model(images[..., :112, :112], sizes.clamp(max=112))  # warm-up
    timings = []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        prediction = model(images, sizes, routing)
        prediction.logits.cpu()  # waits for a GPU
        timings.append((time.perf_counter() - wall, time.process_time() - cpu))
    return *min(timings), prediction.encoding.levels[0].bincount().tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=1)
    repeats = parser.parse_args().repeats
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    adaptive, dense = measure(True, repeats, device), measure(False, repeats, device)
    for name, (wall, cpu, tokens) in (("scale-adaptive", adaptive), ("dense", dense)):
        print(f"{name:15} {wall:7.2f} s ({cpu:.2f} CPU s), tokens per level {tokens}")
    speed_up = dense[0] / adaptive[0]
    print(f"{speed_up:.1f}× faster ({dense[1] / adaptive[1]:.1f}× in CPU time) on {device}")
    return speed_up < 5


if __name__ == "__main__":
    sys.exit(main())
