"""What stands in for kernels that deterministic CUDA or MPS lacks, against those kernels on the CPU."""

import pytest
import torch
from torch.nn import functional as F

from funcs.deform.losses import info_nce
from models import warping
from models.deform.fields import area_mean, pooled


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("shape", [(5, 7), (4, 1, 6)])
def test_sampling_and_both_its_gradients(shape, padding):
    torch.manual_seed(0)
    images, weights = torch.randn(2, 3, *shape, requires_grad=True), torch.randn(2, 3, *[6] * len(shape))
    points = (10 * torch.rand(2, len(shape), *[6] * len(shape)) - 2).requires_grad_()
    results = []
    for sample in (warping.sample, warping._PortableSample.apply):
        values = sample(images, points, padding)
        results.append((values, *torch.autograd.grad(values, (images, points), weights)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("shape", "smaller"), [((10, 13), (4, 8)), ((9, 12, 7), (8, 3, 7))])
def test_pooling(shape, smaller):
    values = torch.randn(2, 3, *shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(area_mean(values, smaller), F.interpolate(values, smaller, mode="area"))
    torch.testing.assert_close(pooled(values, 2), (F.avg_pool2d if len(shape) == 2 else F.avg_pool3d)(values, 2))


def test_info_nce_with_absent_samples_is_that_of_the_others_alone():
    torch.manual_seed(0)
    embeddings, present = torch.randn(5, 4, requires_grad=True), torch.tensor([True, False, True, False, True])
    texts = torch.randn(5, 4) * present[:, None]
    losses = info_nce(embeddings, texts, 0.1, present).sum(), info_nce(embeddings[present], texts[present], 0.1).sum()
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, embeddings)) for loss in losses))
