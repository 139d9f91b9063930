import random

import pytest
import torch
import torch.nn.functional as F

from models.image.bicubic import BicubicByMatrices


@pytest.mark.parametrize("seed", range(12))
def test_matrices_give_the_kernels_values_and_gradients(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    table = torch.randn(1, rng.randint(2, 37), rng.randint(2, 37), 5).permute(0, 3, 1, 2).requires_grad_()
    target = rng.choice([{"size": (rng.randint(1, 40), rng.randint(1, 40))}, {"scale_factor": (0.73, 1.9)}])
    options = {"mode": "bicubic", "align_corners": seed % 2 == 0, "antialias": seed % 3 == 0, **target}
    expected = F.interpolate(table, **options)
    with BicubicByMatrices(), torch.autocast("cpu"):
        found = F.interpolate(table, **options)
    assert "Bicubic" in expected.grad_fn.name() and "Bicubic" not in found.grad_fn.name()
    upstream = torch.randn_like(expected)
    results = [(each, *torch.autograd.grad(each, table, upstream)) for each in (found, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert found.permute(0, 2, 3, 1).view(1, -1, 5).ndim == 3  # as transformers goes on
