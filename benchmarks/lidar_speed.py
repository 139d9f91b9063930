"""Our sparse convolutions beside spconv's CPU build, on one real scan at 5 cm.

    pip install spconv    # the CPU build; only this benchmark needs it
    python -m benchmarks.lidar_speed .../sequences/08/velodyne/000000.bin

Both libraries get the same weights, and their outputs are compared. Runs alternate, and the best time of each counts.
The floor is the layer's matrix products alone, as large dense ones on buffers that stay in cache. With one thread the
clock is CPU time, which other programs disturb less. spconv cannot run a backward pass on a CPU.
"""

import argparse
import time

import numpy as np
import spconv.pytorch as spconv
import torch

from models.lidar.sparse_conv import StridedConv, SubmanifoldConv, TransposedConv
from models.lidar.sparse_grid import SparseGrid

WIDTHS = (32, 32, 64, 128, 256, 256, 128, 96, 96)
LAYERS = ((0, 32), (0, 96), (1, 32), (2, 64), (3, 128), (4, 256))  # (level, channels), as in MinkUNet


def spconv_twin(layer, level):
    """The spconv layer that computes what ours does. `level` is that of its finer side."""
    _, in_channels, out_channels = layer.weight.shape
    if isinstance(layer, SubmanifoldConv):
        twin = spconv.SubMConv3d(in_channels, out_channels, 3, bias=False, indice_key=f"same{level}")
    elif isinstance(layer, StridedConv):
        twin = spconv.SparseConv3d(in_channels, out_channels, 2, 2, bias=False, indice_key=f"down{level}")
    else:
        twin = spconv.SparseInverseConv3d(in_channels, out_channels, 2, bias=False, indice_key=f"down{level}")
    twin.weight.data = layer.weight.data.permute(2, 0, 1).reshape(twin.weight.shape).contiguous()
    return twin.eval()


def spconv_tensor(features, coords):
    shape = ((coords[:, 1:].amax(0) // 16 + 1) * 16).tolist()
    return spconv.SparseConvTensor(features, coords.int(), shape, 1)


class Stack:
    """MinkUNet-18's 3³, down and up convolutions with its skip connections; no normalisation or activation."""

    def __init__(self, width):
        widths = [int(width * base) for base in WIDTHS]
        self.layers = [(SubmanifoldConv(4, widths[0]), 0), (SubmanifoldConv(widths[0], widths[0]), 0)]
        for stage in range(1, 9):
            before, after = widths[stage - 1], widths[stage]
            if stage <= 4:
                level, entering = stage, before
                self.layers.append((StridedConv(before, before), level - 1))
            else:
                level, entering = 8 - stage, after + widths[8 - stage]
                self.layers.append((TransposedConv(before, after), level))
            self.layers += [(SubmanifoldConv(channels, after), level) for channels in (entering, after, after, after)]
        self.twins = [spconv_twin(layer, level) for layer, level in self.layers]

    def ours(self, features, coords):
        grids, skips = [SparseGrid(coords)], []
        for layer, level in self.layers:
            if isinstance(layer, StridedConv):
                skips.append(features)
                grids.append(layer.output_grid(grids[level]))
            features = layer(features, grids[level])
            if isinstance(layer, TransposedConv):
                features = torch.cat([features, skips.pop()], dim=1)
        return features

    def theirs(self, features, coords):
        tensor, skips = spconv_tensor(features, coords), []
        for twin in self.twins:
            if isinstance(twin, spconv.SparseConv3d):
                skips.append(tensor.features)
            tensor = twin(tensor)
            if isinstance(twin, spconv.SparseInverseConv3d):
                tensor = tensor.replace_feature(torch.cat([tensor.features, skips.pop()], dim=1))
        return tensor.features

    def floor(self, grids):
        floors = [
            matmul_floor(
                grids[level].submanifold_map((3, 3, 3)).num_pairs
                if isinstance(layer, SubmanifoldConv)
                else len(grids[level]),
                layer.weight[0],
            )
            for layer, level in self.layers
        ]
        return lambda: [floor() for floor in floors]


def matmul_floor(rows, matrix, chunk=8192):
    """`rows` products with `matrix`, on buffers that stay in cache."""
    inputs, outputs = torch.randn(chunk, matrix.shape[0]), torch.empty(chunk, matrix.shape[1])
    sizes = [min(chunk, rows - start) for start in range(0, rows, chunk)]
    return lambda: [torch.mm(inputs[:size], matrix.detach(), out=outputs[:size]) for size in sizes]


def training_floor(rows, matrix, chunk=8192):
    """The products of a forward and a backward pass: for the output, the input's gradient and the weight's."""
    inputs, outputs, total = (
        torch.randn(chunk, matrix.shape[0]),
        torch.randn(chunk, matrix.shape[1]),
        0 * matrix.detach(),
    )
    sizes = [min(chunk, rows - start) for start in range(0, rows, chunk)]
    forward, backward = matmul_floor(rows, matrix), matmul_floor(rows, matrix.T.contiguous())
    return lambda: [forward(), backward(), [total.addmm_(inputs[:size].T, outputs[:size]) for size in sizes]]


def best_milliseconds(runs, repeats):
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    best = [float("inf")] * len(runs)
    for _ in range(repeats):
        for index, run in enumerate(runs):
            start = clock()
            run()
            best[index] = min(best[index], 1000 * (clock() - start))
    return best


def relative_error(ours, theirs):
    return float((ours - theirs).abs().max() / theirs.abs().max())


@torch.no_grad()
def compare_stack(width, grids, repeats):
    stack, inputs = Stack(width), (torch.randn(len(grids[0]), 4), grids[0].coords)
    error = relative_error(stack.ours(*inputs), stack.theirs(*inputs))
    runs = [lambda: stack.ours(*inputs), lambda: stack.theirs(*inputs), stack.floor(grids)]
    ours, theirs, floor = best_milliseconds(runs, repeats)
    print(f"{width:5} {ours:8.0f} {theirs:8.0f} {floor:8.0f} {ours / theirs:12.2f} {error:11.0e}")


def compare_layer(level, channels, grid, repeats):
    layer = SubmanifoldConv(channels, channels)
    twin = spconv_twin(layer, level)
    features, gradient = torch.randn(len(grid), channels, requires_grad=True), torch.randn(len(grid), channels)
    with torch.no_grad():
        tensor = twin(spconv_tensor(features.detach(), grid.coords)).replace_feature(features.detach())  # holds its map
    runs = [
        torch.no_grad()(lambda: layer(features, grid)),
        lambda: torch.autograd.grad(layer(features, grid), (features, layer.weight), gradient),
        torch.no_grad()(lambda: twin(tensor)),
        training_floor(grid.submanifold_map(layer.kernel).num_pairs, layer.weight[0]),
    ]
    forward, both, theirs, floor = best_milliseconds(runs, repeats)
    print(
        f"{level:5} {channels:8} {forward:8.1f} {theirs:8.1f} {forward / theirs:15.2f}"
        f" {both:8.1f} {floor:8.1f} {both / floor:11.2f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scan", help="a SemanticKITTI .bin file")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--widths", type=float, nargs="*", default=[0.5, 1.0])
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    cells = torch.from_numpy(np.fromfile(arguments.scan, "<f4").reshape(-1, 4)[:, :3] / 0.05).round().long()
    grids = [SparseGrid.from_points(torch.nn.functional.pad(cells - cells.amin(0), (1, 0)))[0]]
    for _ in range(4):
        grids.append(grids[-1].strided((2, 2, 2), (2, 2, 2))[0])
    print(f"Voxels per level: {[len(grid) for grid in grids]}; {arguments.threads} thread(s); milliseconds")

    print("\nStack, forward with map building\nwidth     ours   spconv    floor  ours/spconv  difference")
    for width in arguments.widths:
        compare_stack(width, grids, arguments.repeats)
    print("\nOne 3³ layer, map already built; 'both' and its floor are forward and backward")
    print("level channels  forward   spconv  forward/spconv     both    floor  both/floor")
    for level, channels in LAYERS:
        compare_layer(level, channels, grids[level], arguments.repeats)


if __name__ == "__main__":
    main()
