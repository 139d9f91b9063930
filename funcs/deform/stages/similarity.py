"""How well two images on one grid agree, whatever their contrasts. Images are (*S) in 0..1, and masks 0 or 1.

Gradients are written out instead of left to autograd: that is faster on a CPU, and needs no backward kernel of
`grid_sample`, which is not deterministic on CUDA and is missing on MPS.
"""

from typing import NamedTuple

import torch
from torch import Tensor

NOISE_VARIANCE = 1e-5  # windows flatter than this hardly count
MISFIT = 0.1  # added to each window's unexplained share of variance, so that a perfect match has a finite weight
OTHER_CONTRAST = 0.1  # the opposed share above which two images differ in contrast; within one it stays near 0.01
EDGE_SLOPE = 0.02  # intensity per voxel, at which an edge counts half


class Pull(NamedTuple):
    """The derivatives of a similarity by each voxel of the moved image."""

    gain: Tensor  # the first
    curvature: Tensor  # minus the second, as Gauss and Newton estimate it


class LocalFit:
    """-log(1 - r²) / 2, summed over a window around each voxel of `mask`, with r the correlation within the mask.

    That is the windows' mutual information if they were Gaussian. It rises with ANTs' r² (Avants et al., 2008), but
    lets the windows that fit well outweigh those that cannot. Windows are 3 voxels a side, since larger ones often
    hold three tissues, which no straight line maps from one contrast to another.
    """

    def __init__(self, fixed: Tensor, mask: Tensor) -> None:
        self._fixed, self._mask = fixed, mask
        self._share = window_sum(mask).clamp_(min=1).reciprocal_().mul_(mask)
        self._mean = self._window_mean(mask * fixed)
        variance = self._window_mean(mask * fixed * fixed).addcmul_(self._mean, self._mean, value=-1)
        self._variance = variance.clamp_(min=0).add_(NOISE_VARIANCE).mul_(1 + MISFIT)

    def pull(self, moved: Tensor) -> Pull:
        mean, covariance, regression = self._regress(moved)
        scale = torch.addcmul(self._variance, regression, covariance, value=-1).clamp_(min=NOISE_VARIANCE)
        scale = torch.div(regression, scale, out=scale).mul_(self._share)
        curvature = regression.mul_(scale)
        offset = window_sum(mean.mul_(curvature).addcmul_(scale, self._mean, value=-1))
        curvature = window_sum(curvature).mul_(self._mask)
        gain = offset.addcmul_(window_sum(scale), self._fixed).mul_(self._mask).addcmul_(curvature, moved, value=-1)
        return Pull(gain, curvature)

    def score(self, moved: Tensor) -> float:
        _, covariance, regression = self._regress(moved)
        return -float((covariance * regression / self._variance).clamp_(max=1 / (1 + MISFIT)).neg_().log1p_().sum()) / 2

    def opposed_share(self, moved: Tensor) -> float:
        """How much of the fit comes from windows in which one image brightens as the other darkens."""
        _, covariance, regression = self._regress(moved)
        fits = (covariance * regression / self._variance).square()  # squared, so that chance hardly counts
        return float((fits * (covariance < 0)).sum() / fits.sum().clamp(min=1e-12))

    def _regress(self, moved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """In each window: the moved image's mean, the covariance, and the slope of the fixed image on the moved."""
        seen = moved * self._mask
        mean = self._window_mean(seen)
        covariance = self._window_mean(seen * self._fixed).addcmul_(mean, self._mean, value=-1)
        variance = self._window_mean(seen.mul_(moved)).addcmul_(mean, mean, value=-1)
        return mean, covariance, covariance / variance.clamp_(min=0).add_(NOISE_VARIANCE)

    def _window_mean(self, values: Tensor) -> Tensor:
        return window_sum(values).mul_(self._share)


def window_sum(values: Tensor) -> Tensor:
    """Over each voxel and its neighbours, 3 a side."""
    for axis, side in enumerate(values.shape):
        total = values.clone()
        total.narrow(axis, 1, side - 1).add_(values.narrow(axis, 0, side - 1))
        total.narrow(axis, 0, side - 1).add_(values.narrow(axis, 1, side - 1))
        values = total
    return values


def slopes_of(image: Tensor) -> Tensor:
    """(D, *S) central differences; zero across the faces."""
    slopes = image.new_zeros(image.ndim, *image.shape)
    for axis, side in enumerate(image.shape):
        if side > 2:
            inner = slopes[axis].narrow(axis, 1, side - 2)
            inner.copy_(image.narrow(axis, 2, side - 2)).sub_(image.narrow(axis, 0, side - 2))
    return slopes.mul_(0.5)


def edge_features(image: Tensor, mask: Tensor) -> Tensor:
    """(F, *S): which way the edges run, without their sign or height (Haber and Modersitzki, 2006).

    These are the entries of the trace-free outer product of the unit gradient, so the product of two images' features
    sums to cos² - 1/D at an edge: zero, on average, between unrelated images.
    """
    slopes = slopes_of(image)
    unit = slopes * (mask / (slopes.square().sum(0) + EDGE_SLOPE**2)).sqrt()
    squares = unit.square()
    mixed = [2**0.5 * unit[first] * unit[second] for first in range(len(unit)) for second in range(first)]
    return torch.cat([squares - squares.mean(0), torch.stack(mixed)])
