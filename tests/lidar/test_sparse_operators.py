"""Sparse operators against their dense counterparts, in float32."""

import pytest
import torch
import torch.nn.functional as F

from models.lidar import kernel_map, pair_products
from models.lidar.sparse_conv import StridedConv, SubmanifoldConv, TransposedConv
from models.lidar.sparse_grid import MAX_COORDINATE, SparseGrid
from models.lidar.transfer import pixels_to_points, points_to_voxels, voxels_to_points

SHAPE = (9, 8, 6)
STRIDED = [((2, 2, 2), (2, 2, 2)), ((3, 3, 3), (2, 2, 2)), ((3, 3, 3), (2, 2, 1)), ((1, 3, 2), (3, 1, 2))]


@pytest.fixture(autouse=True, params=[(40, "numpy"), (40, "torch"), (20_000, "numpy"), (20_000, "torch")], ids=str)
def seeded_with_block_size_and_library(request, monkeypatch):
    pairs, library = request.param
    monkeypatch.setattr(kernel_map, "CPU_BLOCK_PAIRS", pairs)
    if library == "torch":
        monkeypatch.setattr(pair_products, "_in_numpy", pair_products._in_torch)
    else:
        monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    torch.manual_seed(pairs)


def random_grid(density=0.3):
    return SparseGrid((torch.rand(2, *SHAPE) < density).nonzero(), SHAPE)


def dense(features, grid):
    volume = features.new_zeros(2, *grid.shape, features.shape[1])
    return volume.index_put(tuple(grid.coords.T), features).permute(0, 4, 1, 2, 3)


def at_sites(volume, grid):
    return volume.permute(0, 2, 3, 4, 1)[tuple(grid.coords.T)]


def dense_weight(layer):
    return layer.weight.permute(2, 1, 0).unflatten(2, layer.kernel)


def assert_same_with_gradients(ours, reference, *inputs):
    torch.testing.assert_close(ours, reference, atol=1e-5, rtol=0)
    upstream = torch.randn_like(ours) / 4
    gradients = [torch.autograd.grad(output, inputs, upstream) for output in (ours, reference)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("density", [0.02, 0.3, 1])
@pytest.mark.parametrize("kernel", [(3, 3, 3), (1, 3, 3), (3, 1, 3), (1, 1, 3), (5, 3, 1), (2, 2, 2), (4, 1, 3), 1])
def test_submanifold_matches_conv3d(kernel, density):
    grid, layer = random_grid(density), SubmanifoldConv(3, 5, kernel)
    features = torch.randn(len(grid), 3).div(4).requires_grad_()
    reference = at_sites(F.conv3d(dense(features, grid), dense_weight(layer), padding="same"), grid)
    assert_same_with_gradients(layer(features, grid), reference, features, layer.weight)


@pytest.mark.parametrize(("kernel", "stride"), STRIDED)
def test_strided_matches_conv3d_and_reaches_the_same_sites(kernel, stride):
    grid, layer = random_grid(0.1), StridedConv(3, 5, kernel, stride)
    features = torch.randn(len(grid), 3, requires_grad=True)
    coarse, padding = layer.output_grid(grid), [(size - 1) // 2 for size in kernel]
    reached = F.conv3d(dense(torch.ones(len(grid), 1), grid), torch.ones(1, 1, *kernel), None, stride, padding)
    assert torch.equal(coarse.coords, reached[:, 0].nonzero())
    reference = at_sites(F.conv3d(dense(features, grid), dense_weight(layer), None, stride, padding), coarse)
    assert_same_with_gradients(layer(features, grid), reference, features, layer.weight)


@pytest.mark.parametrize(("kernel", "stride"), STRIDED)
def test_transposed_matches_conv_transpose3d(kernel, stride):
    grid, layer = random_grid(), TransposedConv(5, 3, kernel, stride)
    coarse = grid.strided(kernel, stride)[0]
    features = torch.randn(len(coarse), 5, requires_grad=True)
    padding, room = [(size - 1) // 2 for size in kernel], [step - 1 for step in stride]
    volume = F.conv_transpose3d(
        dense(features, coarse), dense_weight(layer).transpose(0, 1), None, stride, padding, room
    )
    assert_same_with_gradients(layer(features, grid), at_sites(volume, grid), features, layer.weight)


def test_a_frozen_weight_or_input_leaves_the_other_gradient_unchanged():
    grid, layer = random_grid(), SubmanifoldConv(3, 4)
    features = torch.randn(len(grid), 3, requires_grad=True)
    both = torch.autograd.grad(layer(features, grid).square().sum(), (features, layer.weight))
    assert torch.equal(torch.autograd.grad(layer(features.detach(), grid).square().sum(), layer.weight)[0], both[1])
    layer.requires_grad_(False)
    assert torch.equal(torch.autograd.grad(layer(features, grid).square().sum(), features)[0], both[0])


def test_autocast_computes_in_bfloat16_and_returns_float32_gradients():
    grid, layer = random_grid(), SubmanifoldConv(8, 8)
    features = torch.randn(len(grid), 8, requires_grad=True)
    exact = torch.autograd.grad(layer(features, grid).sum(), (features, layer.weight))
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(features, grid)
    assert output.dtype == torch.bfloat16
    for rough, wanted in zip(torch.autograd.grad(output.sum(), (features, layer.weight)), exact, strict=True):
        assert (rough - wanted).norm() < 0.02 * wanted.norm()


def test_the_ends_of_an_axis_are_not_neighbours():
    top = MAX_COORDINATE
    grid = SparseGrid(torch.tensor([[0, 0, 0, top], [0, 0, 1, 0], [0, 0, top, 0], [0, top, top, top], [1, 0, 0, 0]]))
    assert grid.submanifold_map((3, 3, 3)).num_pairs == len(grid)


def test_an_empty_grid_gives_empty_outputs_and_zero_gradients():
    grid = random_grid(0)
    layers = [SubmanifoldConv(2, 2), StridedConv(2, 2), TransposedConv(2, 2)]
    features = torch.zeros(0, 2)
    for layer in layers:
        features = layer(features, grid)
    features.sum().backward()
    assert features.shape == (0, 2)
    assert not any(layer.weight.grad.any() for layer in layers)


def test_sites_are_checked_and_from_points_sorts_them():
    points = torch.randint(0, 3, (60, 4))
    with pytest.raises(ValueError, match="from_points"):
        SparseGrid(points)
    with pytest.raises(ValueError, match="must lie in"):
        SparseGrid.from_points(points - 1)
    grid, sites = SparseGrid.from_points(points)
    assert torch.equal(grid.coords, points.unique(dim=0))
    assert torch.equal(grid.coords[sites], points)


def test_voxels_to_points_is_grid_sample_renormalised_over_occupied_corners():
    points = (torch.rand(2, 32, 28, 20) < 0.004).nonzero()
    grid, _ = SparseGrid.from_points(points // torch.tensor([1, 4, 4, 4]), SHAPE)
    features = torch.randn(len(grid), 3, requires_grad=True)
    where = (2 * points[:, 1:] / 4 / (torch.tensor(SHAPE) - 1) - 1).flip(1).expand(2, 1, 1, -1, 3)
    volume = dense(F.pad(features, (0, 1), value=1), grid)
    sampled = F.grid_sample(volume, where, align_corners=True)[points[:, 0], :, 0, 0, torch.arange(len(points))]
    assert_same_with_gradients(voxels_to_points(grid, points, 4)(features), sampled[:, :3] / sampled[:, 3:], features)


def test_points_to_voxels_is_the_mean():
    points = torch.randint(0, 6, (200, 4))
    grid, sites = SparseGrid.from_points(points // torch.tensor([1, 2, 2, 2]))
    features = torch.randn(200, 3, requires_grad=True)
    means = torch.stack([features[sites == site].mean(0) for site in range(len(grid))])
    assert_same_with_gradients(points_to_voxels(grid, points, 2)(features), means, features)


def test_pixels_to_points_is_bilinear_upsampling_that_wraps_in_azimuth():
    image = torch.randn(2, 3, 4, 6, requires_grad=True)
    upsampled = F.interpolate(image.repeat(1, 1, 1, 3), scale_factor=4, mode="bilinear")[..., 24:48]
    ours = pixels_to_points(torch.ones(2, 16, 24).nonzero(), (2, 4, 6), 4)(image.permute(0, 2, 3, 1).flatten(0, 2))
    assert_same_with_gradients(ours, upsampled.permute(0, 2, 3, 1).flatten(0, 2), image)


@pytest.mark.gpu
def test_a_gpu_agrees_with_the_cpu():
    grid, layers = random_grid(), torch.nn.ModuleList([SubmanifoldConv(4, 4), StridedConv(4, 4), TransposedConv(4, 4)])
    inputs, results = torch.randn(len(grid), 4), []
    for device in ("cpu", "cuda"):
        features, sites = inputs.to(device), SparseGrid(grid.coords.to(device))
        for layer in layers.to(device):
            features = layer(features, sites)
        results.append((features, *torch.autograd.grad(features.sum(), list(layers.parameters()))))
    torch.testing.assert_close(*results, check_device=False, atol=1e-4, rtol=1e-4)
