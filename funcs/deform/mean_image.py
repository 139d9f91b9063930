"""The mean training image, which stands in for a blank condition, in the form that a checkpoint's facts keep."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.deform.datasets import SingleImages
from models.deform.fields import area_mean, resize

MOST_IMAGES = 256
LONGEST_SIDE = 48  # a mean of unregistered images holds no finer detail


def mean_image_fact(images: SingleImages) -> dict[str, Any]:
    """Of the images as training shows them, augmentation included. Voxels are bytes, as Base64."""
    chosen = np.linspace(0, len(images) - 1, min(len(images), MOST_IMAGES)).round().astype(int).tolist()
    shape = [min(side, LONGEST_SIDE) for side in images.collection.grid.shape]
    mean = torch.cat([area_mean(images[index]["image"][None], shape) for index in chosen]).mean(0)
    voxels = (255 * mean.clamp(0, 1)).round().byte().numpy().tobytes()
    return {"shape": shape, "voxels": base64.b64encode(voxels).decode()}


def mean_image_from(fact: dict[str, Any], shape: Sequence[int]) -> Tensor:
    """(1, 1, *shape) in 0..1."""
    voxels = torch.frombuffer(bytearray(base64.b64decode(fact["voxels"])), dtype=torch.uint8)
    return resize(voxels.view(1, 1, *fact["shape"]) / 255, shape, align_corners=False)
