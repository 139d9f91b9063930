"""Image classifiers: a small CNN to train from scratch, or a linear head on any feature extractor."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class SmallCNN(nn.Module):
    """Images (B, bands, H, W) in about 0..1 -> features (B, width). Each stage but the last halves the image."""

    def __init__(self, widths: Sequence[int], bands: int = 3) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in zip([bands, *widths], widths, strict=False):
            pool = nn.MaxPool2d(2, ceil_mode=True)
            layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(True), pool]
        self.stages = nn.Sequential(*layers[:-1])
        self.width = 2 * widths[-1]

    def forward(self, images: Tensor) -> Tensor:
        features = self.stages((images - 0.5).contiguous(memory_format=torch.channels_last))  # faster on CPUs too
        return torch.cat([features.mean(dim=(2, 3)), features.amax(dim=(2, 3))], dim=1)


class Classifier(nn.Module):
    """Images, or the backbone's features (B, width) of them -> logits (B, classes)."""

    def __init__(self, backbone: nn.Module, width: int, num_classes: int, dropout: float) -> None:
        super().__init__()
        self.backbone = backbone
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, num_classes)
        nn.init.zeros_(self.head.weight)  # a random head would send noise into pretrained features
        nn.init.zeros_(self.head.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.dropout(images if images.ndim == 2 else self.backbone(images)))
