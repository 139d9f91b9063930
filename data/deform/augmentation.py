"""Training augmentation, after OmniMorph: one random draw shared by all the images of a sample."""

import math
import random
from dataclasses import dataclass

import numpy as np
import torch
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation
from torch import Tensor

from models.warping import resample

FOREGROUND_LEVEL = 0.01
ETA = 0.1


@dataclass
class Augmentation:
    rotate: bool = True  # single images only
    permute: bool = True  # axes of equal length
    flip: bool = True
    window: bool = True
    gain: bool = True  # gain and offset

    def apply(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """(N, *S) images in 0..1, one or a pair -> the augmented images and their foreground masks."""
        if self.rotate and len(images) == 1 and random.random() < 0.5:
            images = _rotate(images)
        else:
            if self.permute:
                images = _permute_equal_axes(images)
            if self.flip:
                images = images.flip([axis for axis in range(1, images.ndim) if random.random() < 0.5])
        foreground = (images > FOREGROUND_LEVEL).float()  # now, before an offset lifts the background
        if self.window and random.random() < 0.5:
            low, high = random.uniform(0, 2 * ETA), random.uniform(0, 2 * ETA)
            images = (images - low).clamp(0, 1 - low - high)
        if self.gain:
            images = random.gauss(1, ETA) * images + random.gauss(0, ETA)
        return images, foreground


def _rotate(images: Tensor) -> Tensor:
    dims = images.ndim - 1
    axis = torch.randn(3).numpy() if dims == 3 else np.array([0.0, 0.0, 1.0])
    rotation = Rotation.from_rotvec(axis / np.linalg.norm(axis) * random.uniform(-math.pi, math.pi))
    centre = (np.array(images.shape[1:]) - 1) / 2
    turn = rotation.as_matrix()[:dims, :dims]
    return resample(images, from_matvec(turn, centre - turn @ centre), images.shape[1:])


def _permute_equal_axes(images: Tensor) -> Tensor:
    order = np.arange(images.ndim)
    for side in sorted(set(images.shape[1:])):
        axes = [axis for axis in range(1, images.ndim) if images.shape[axis] == side]
        order[axes] = random.sample(axes, len(axes))
    return images.permute(order.tolist())
