"""Square crops at any angle and size. A crop is two points (2, 2): its centre, and one that lies straight above."""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

SIDE = 2.5  # of a crop, in distances between its two points
DIMMING, FADE = 0.7, 0.1  # how far all beyond a person's box turns grey, and over what share of the box's long side


def to_image(crop: np.ndarray, size: int, mirrored: bool = False) -> np.ndarray:
    """(2, 3): from the pixels of a crop that is `size` wide to the image's."""
    down = (crop[0] - crop[1]) * SIDE / size
    right = np.array([down[1], -down[0]]) * (-1 if mirrored else 1)
    return np.stack([right, down, crop[0] - (right + down) * size / 2], 1)


def inverse(affine: np.ndarray) -> np.ndarray:
    return np.linalg.inv(np.vstack([affine, [0, 0, 1]]))[:2]


def apply(affine: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ affine[:, :2].T + affine[:, 2]


def _places(affine: np.ndarray, size: int) -> np.ndarray:
    """(2, size, size) float32: where the centres of a crop's pixels go."""
    steps = np.arange(size, dtype=np.float32) + 0.5
    across, down, origin = affine.astype(np.float32).T[..., None, None]
    return (across * steps + origin) + down * steps[:, None]


class Picture:
    """An image with its halvings, made as they are needed, so that a large crop is averaged and not sampled."""

    def __init__(self, image: Image.Image) -> None:
        self.image, self._levels = image, [image]

    def holds(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(((points >= 0) & (points <= self.image.size)).all(-1))

    def cuts_off(self, box: np.ndarray) -> bool:
        """Whether the person in `box` may go on below the picture."""
        return bool(box[3] + 0.03 * (box[2:] - box[:2]).max() > self.image.height)

    def cut(self, affine: np.ndarray, size: int, box: np.ndarray) -> Tensor:
        """(1, 3, size, size) in 0..1. Dimming all beyond `box` keeps a keypoint model from straying to a neighbour.

        The image's edge is repeated outwards, so a person whom it cuts off seems to go on.
        """
        level = max(0, math.floor(math.log2(np.linalg.norm(affine[:, 0])) + 0.4))
        while len(self._levels) <= level:
            self._levels.append(self._levels[-1].reduce(2))
        image, shrink = self._levels[level], 2**level
        corners = apply(affine, np.array([[0, 0], [0, size], [size, 0], [size, size]])) // shrink
        low = (corners.min(0) - 1).clip(0, np.array(image.size) - 1).astype(int)
        high = (corners.max(0) + 2).clip(low + 1, image.size).astype(int)
        region = torch.from_numpy(np.array(image.crop((*low, *high)))).permute(2, 0, 1)[None] / 255
        to_region = (affine / shrink - np.c_[np.zeros((2, 2)), (low + high) / 2]) * (2 / (high - low))[:, None]
        grid = torch.from_numpy(_places(to_region, size)).permute(1, 2, 0)[None]
        pixels = functional.grid_sample(region, grid, padding_mode="border", align_corners=False)

        side = (box[2:] - box[:2]).max()
        near = np.where(box[:2] < 0.02 * side, -np.inf, box[:2]).astype(np.float32)[:, None, None]
        far = np.where(box[2:] + 0.02 * side > self.image.size, np.inf, box[2:]).astype(np.float32)[:, None, None]
        places = _places(affine, size)
        beyond = np.maximum(near - places, places - far).max(0) / float(FADE * side)
        return pixels.lerp_(torch.tensor(0.5), torch.from_numpy(DIMMING * beyond.clip(0, 1)))
