import numpy as np
import pytest
import torch
from scipy import ndimage

from models import warping


def random_points(shape, seed):
    """Some lie well outside."""
    points = np.random.default_rng(seed).uniform(-0.4, 1.4, (len(shape), *[7] * len(shape)))
    return torch.tensor((points.T * shape).T, dtype=torch.float32)


def interpolate(array, points, order=1, mode="grid-constant"):
    return ndimage.map_coordinates(array, points.numpy(), order=order, mode=mode)


@pytest.mark.parametrize("shape", [(5, 8), (4, 6, 9), (5, 1, 3)])
def test_sampling_agrees_with_scipy(shape):
    image, points = torch.rand(shape), random_points(shape, 0)
    for padding, mode in (("zeros", "grid-constant"), ("border", "nearest")):
        with torch.autocast("cpu", torch.bfloat16):
            sampled = warping.sample(image[None, None], points[None], padding)[0, 0]
        np.testing.assert_allclose(sampled, interpolate(image.numpy(), points, mode=mode), atol=1e-5)
    labels = torch.randint(2**30, shape)
    nearest = warping.sample_nearest(labels[None], points[None])[0]
    np.testing.assert_array_equal(nearest, interpolate(labels.numpy(), points, order=0))


@pytest.mark.parametrize("shape", [(5, 8), (4, 6, 9), (5, 1, 3)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_the_vote_is_the_argmax_of_interpolated_one_hot_maps(shape, dtype):
    labels, points = torch.randint(4, shape, generator=torch.Generator().manual_seed(1)), random_points(shape, 1)
    weights = np.stack([interpolate((labels == label).double().numpy(), points) for label in range(4)])
    weights[0] = 1 - weights[1:].sum(0)
    voted = warping.sample_by_vote(labels.to(dtype)[None], points[None])[0]
    np.testing.assert_array_equal(voted, weights.argmax(0))


def test_resampling_in_slabs_agrees_with_scipy(monkeypatch):
    monkeypatch.setattr(warping, "_SLAB_VOXELS", 100)
    matrix = np.array([[0.9, 0.2, 0, -1], [-0.1, 1.3, 0, 0.5], [0, 0.1, -1, 6], [0, 0, 0, 1]])
    image = torch.rand(8, 7, 6)
    expected = ndimage.affine_transform(image.numpy(), matrix, output_shape=(9, 6, 7), order=1, mode="grid-constant")
    np.testing.assert_allclose(warping.resample(image[None], matrix, (9, 6, 7))[0], expected, atol=1e-5)
    labels = torch.randint(9, (8, 7, 6))
    assert torch.equal(warping.resample_labels(labels, np.eye(4), (8, 7, 6)), labels)


def test_a_warp_pulls_back():
    image, displacement = torch.rand(1, 1, 4, 6), torch.zeros(1, 2, 4, 6)
    displacement[:, 1] = 2
    torch.testing.assert_close(warping.warp(image, displacement)[..., :4], image[..., 2:])


def test_a_nan_displacement_does_not_crash_the_backward_pass():
    image = torch.rand(2, 2, 16, 16, requires_grad=True)
    warping.warp(image, torch.full((2, 2, 16, 16), torch.nan, requires_grad=True), "border").sum().backward()
    assert image.grad.isfinite().all()
