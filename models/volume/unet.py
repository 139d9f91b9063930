"""The 3D U-Net that an architecture string describes."""

import torch
from torch import Tensor, nn

from models.norms import InstanceNorm
from models.volume.architecture import Layer, parse_architecture

_ACTIVATIONS = {"relu": nn.ReLU, "leaky_relu": nn.LeakyReLU, "elu": nn.ELU}


class UNet(nn.Module):
    """(B, channels, Z, Y, X) to logits. Modules are registered in the string's order, which `.nz` files rely on."""

    def __init__(self, architecture: str, in_channels: int) -> None:
        super().__init__()
        parsed = parse_architecture(architecture)
        self.multiple = parsed.multiple
        self.out_channels = parsed.head.channels
        self.encoder = nn.ModuleList()
        self.decoder = nn.ModuleList()
        widths = [in_channels]
        for line in parsed.encoder:
            self.encoder.append(level := _Level(line, widths[-1], head=None))
            widths.append(level.out_channels)
        width = widths.pop()
        for line in parsed.decoder:
            self.decoder.append(level := _Level(line, widths.pop() + width, parsed.head))
            width = level.out_channels
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        """The finest head's logits."""
        return self.all_logits(images)[0]

    def all_logits(self, images: Tensor) -> list[Tensor]:
        """Every head's logits, finest first."""
        if any(side % multiple for side, multiple in zip(images.shape[2:], self.multiple, strict=True)):
            raise ValueError(f"The input's sides {tuple(images.shape[2:])} must be multiples of {self.multiple}.")
        features = images.contiguous(memory_format=torch.channels_last_3d)
        skips = []
        logits: list[Tensor] = []
        for level in self.encoder:
            features, _ = level(features)
            skips.append(features)
        skips.pop()
        for level in self.decoder:
            features, heads = level(torch.cat([skips.pop(), features], dim=1))
            logits += heads
        return logits[::-1]


class _Level(nn.Module):
    """One line of the string. A layer with the head's text branches off; the rest run in sequence."""

    def __init__(self, line: list[Layer], channels: int, head: Layer | None) -> None:
        super().__init__()
        self.is_head = [head is not None and layer.text == head.text for layer in line]
        self.layers = nn.ModuleList()
        for layer, is_head in zip(line, self.is_head, strict=True):
            activation = [_ACTIVATIONS[layer.activation](inplace=layer.kind != "max_pool")] if layer.activation else []
            self.layers.append(nn.Sequential(_build(layer, channels), *activation))
            if not is_head:
                channels = layer.channels or channels
        self.out_channels = channels

    def forward(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        logits = []
        for layer, is_head in zip(self.layers, self.is_head, strict=True):
            if is_head:
                logits.append(layer(features))
            else:
                features = layer(features)
        return features, logits


def _build(layer: Layer, channels: int) -> nn.Module:
    match layer.kind:
        case "conv":
            return nn.Conv3d(channels, layer.channels, layer.kernel, layer.stride, padding=layer.kernel // 2)
        case "conv_trans":
            return nn.ConvTranspose3d(channels, layer.channels, layer.stride, layer.stride)
        case "max_pool":
            return nn.MaxPool3d(layer.stride)
        case "upsample":
            return nn.Upsample(scale_factor=layer.stride)
        case "norm":
            return InstanceNorm(channels)
        case _:
            return nn.BatchNorm3d(channels)
