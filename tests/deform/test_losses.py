import math

import numpy as np
import pytest
import torch

from funcs.deform import losses
from models.deform.fields import determinant, forward_gradient
from models.warping import voxel_coordinates
from tests.deform.scenes import smooth_field, texture


def linear_field(matrix, shape):
    """In voxels, zero at the centre voxel."""
    offsets = voxel_coordinates(shape) - (torch.tensor(shape) // 2).view(-1, *[1] * len(shape))
    return torch.einsum("ij,j...->i...", torch.tensor(matrix, dtype=torch.float32), offsets)[None]


@pytest.mark.parametrize("dims", [2, 3])
def test_determinant_of_linear_fields_agrees_with_numpy(dims):
    for matrix in np.random.default_rng(0).normal(size=(10, dims, dims)):
        gradient = forward_gradient(linear_field(matrix, (5, 7, 4)[:dims]))
        expected = np.linalg.det(np.eye(dims) + matrix)
        np.testing.assert_allclose(determinant(gradient), expected, atol=1e-4)
        assert losses.fold_penalty(gradient).item() == pytest.approx(max(0, -expected), abs=1e-4)


def test_regulariser_of_a_mirror_worked_by_hand():
    mirror = linear_field([[-2, 0], [0, 0]], (10, 20)) / torch.tensor([10, 20]).view(2, 1, 1)  # det = -1
    assert losses.regulariser(mirror, 0.2).item() == pytest.approx(((2 - 0.0128) / 4 + 2 * 1) / 128)


def test_range_penalty_of_a_translation_worked_by_hand():
    field = torch.zeros(1, 2, 8, 8)
    field[:, 1] = 0.9
    assert losses.range_penalty(field, 0.2).item() == pytest.approx((0.9 - 0.2) / 2 + (0.9 - 0.7) / 2)
    assert losses.range_penalty(field / 5, 0.2).item() == 0


def test_inverse_errors_are_best_for_the_true_inverse_and_ignore_masked_voxels():
    step, weights = linear_field(-0.2 * np.eye(2), (21, 21)) / 21, torch.ones(1, 1, 21, 21)
    weights[..., 10, 10] = 0  # no motion there
    angle, distance = losses.inverse_errors(linear_field(0.25 * np.eye(2), (21, 21)) / 21, step, weights)
    assert (angle.item(), distance.item()) == pytest.approx((-1, 0), abs=1e-4)
    assert losses.inverse_errors(-step, step, weights)[1].item() == pytest.approx(0.04, abs=1e-3)
    still = torch.zeros_like(step, requires_grad=True)
    angle, distance = losses.inverse_errors(still, step, weights)
    assert (angle.item(), distance.item()) == pytest.approx((0, 1), abs=1e-3)
    assert torch.autograd.grad(angle + distance, still)[0].isfinite().all()


def test_local_correlation_agrees_with_numpy_in_each_window():
    a, b = (texture(seed, (12, 14)) / 10 for seed in (0, 1))
    found = losses.LocalCorrelation(torch.tensor(b)[None, None], 5)(torch.tensor(a)[None, None])[0, 0]
    for i, j in np.ndindex(a.shape):
        window = np.s_[max(0, i - 2) : i + 3, max(0, j - 2) : j + 3]
        assert found[i, j] == pytest.approx(np.corrcoef(a[window].ravel(), b[window].ravel())[0, 1] ** 2, abs=2e-3)


def test_lncc_ignores_gain_and_is_the_same_under_autocast():
    image, other = (torch.tensor(texture(seed, (40, 40)))[None, None] / 20 for seed in (0, 1))
    weights = torch.ones_like(image)
    assert losses.multiscale_lncc(3 * image + 1, image, weights, 9).item() == pytest.approx(-1, abs=1e-3)
    plain = losses.multiscale_lncc(other, image, weights, 9)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(losses.multiscale_lncc(other, image, weights, 9), plain)
        assert losses.regulariser(smooth_field(0, (9, 9), 0.1)[None], 0.2).dtype == torch.float32
    assert plain > -0.4


def test_info_nce_rejects_the_constant_embedding():
    texts = torch.tensor([[1, 0.1], [1, -0.1], [1, -0.1], [1, 0.1]])
    constant = torch.tensor([[1.0, 0]] * 4)
    assert losses.info_nce(constant, texts, 0.001).mean() == pytest.approx(math.log(4), abs=1e-3)
    assert losses.info_nce(texts, texts, 0.001).mean() == pytest.approx(math.log(2), abs=1e-3)  # twins tie
    assert losses.info_nce(constant[:0], texts[:0], 0.1).sum() == 0
