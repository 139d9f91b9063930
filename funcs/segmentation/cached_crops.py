"""Training crops that come with their share of a frozen backbone's cached features."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from data.formats.rasters import size_of
from data.image.pictures import as_array, scaled
from data.segmentation.samples import MaskedPhoto, RandomCrops
from funcs.image.feature_cache import FeatureCache
from models.segmentation.tiling import resampled


class CachedCrops:
    """Samples are (pixels, classes, features (width, cells, cells)). The backbone has seen the whole region that a crop
    is from, as it sees a whole tile in inference. Zoom and mirroring move its features with the pixels.
    """

    def __init__(self, crops: RandomCrops, cache: FeatureCache, keys: Sequence[str], cells: int) -> None:
        self.crops, self.cache, self.keys, self.cells = crops, cache, keys, cells
        self.sample_name, self.fingerprint, self.files = crops.sample_name, crops.fingerprint, crops.files

    def __len__(self) -> int:
        return len(self.crops)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        photo = self.crops.photos[index]
        crop, features = self.crops.crop(photo), self.cache.get(self.keys[index], partial(self._view, photo))
        left, top, right, bottom = photo.box
        across, down = features.shape[2] / (right - left), features.shape[1] / (bottom - top)
        x, y, x_end, y_end = crop.box
        box = ((x - left) * across, (y - top) * down, (x_end - left) * across, (y_end - top) * down)
        features = resampled(features, box, (self.cells, self.cells))
        return crop.pixels, crop.classes, features.flip(2) if crop.is_flipped else features

    def view(self, index: int) -> Tensor:
        return self._view(self.crops.photos[index])

    def _view(self, photo: MaskedPhoto) -> Tensor:
        size = scaled(size_of(photo.box), self.crops.scale)
        return torch.from_numpy(as_array(photo.picture.planes(photo.box, size)))
