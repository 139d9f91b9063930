"""Normalisation that keeps the channels-last layout, in which convolutions are fastest."""

import torch
from torch import Tensor, nn


class InstanceNorm(nn.GroupNorm):
    """Instance norm (Ulyanov et al., 2016) in any number of dimensions, stored as `GroupNorm(channels, channels)`.

    `nn.InstanceNorm3d` transposes a channels-last input on every device, and `nn.GroupNorm` does on CUDA, where
    autocast also widens it to float32. Batch norm does neither, and over a single sample it is the same function.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels)

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cuda or input.is_contiguous():
            return super().forward(input)
        samples = [
            nn.functional.batch_norm(sample, None, None, self.weight, self.bias, training=True, eps=self.eps)
            for sample in input.split(1)
        ]
        return samples[0] if len(samples) == 1 else torch.cat(samples)
