"""PNG masks in place of score maps: each photo votes for one class at each pixel, or for none."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from data.formats.orientation import as_stored, exif_orientation
from data.fusion.options import MaskOptions
from data.fusion.scenes import Photo
from data.segmentation.masks import MaskCoding, survey_masks
from engines.errors import InputError

_SECTION = "task.prepare.masks"


def has_mask(photo: Photo) -> bool:
    return photo.scores is not None and photo.scores.suffix.lower() == ".png"


class ScoreMasks:
    def __init__(self, photos: Sequence[Photo], options: MaskOptions, num_classes: int = 0) -> None:
        """Without `num_classes` or lists in `options`, the masks are searched for their highest class."""
        count = len(options.label_ids or options.colours) or num_classes
        if not count:
            paths = [photo.scores for photo in photos if photo.scores]
            count, colours = survey_masks(paths, options.ignore_labels, options.ignore_colours, _SECTION)
            if colours:
                raise InputError(
                    f"The masks in {paths[0].parent} are in colour. List the classes' colours in their order, as in "
                    f"'{_SECTION}.colours={colours}'."
                )
        ignored = options.ignore_labels, options.ignore_colours
        self._coding = MaskCoding(count, options.colours, options.label_ids, *ignored, section=_SECTION)
        self.num_classes, self._upright = count, options.upright

    def read(self, photo: Photo) -> NDArray[np.uint8]:
        """(h, w) classes over the photo's stored pixels, and 255 where the mask gives none."""
        assert photo.scores is not None
        mask, lens = self._coding.read(photo.scores, upright=False), photo.camera.lens
        orientation, upright = exif_orientation(photo.path), self._upright
        if orientation > 1 and upright is None:
            if orientation > 4 and lens.width != lens.height:  # a quarter turn shows in the shape
                upright = (mask.shape[1] > mask.shape[0]) != (lens.width > lens.height)
            else:
                raise InputError(
                    f"{photo.path} is turned or mirrored by its EXIF orientation. Set {_SECTION}.upright=true if "
                    f"{photo.scores.name} follows the photo as a viewer shows it, or false if as it is stored."
                )
        mask = as_stored(mask, orientation) if upright else mask
        height, width = mask.shape
        if (width - height) * (lens.width - lens.height) < 0:
            raise InputError(
                f"{photo.scores} is {width}×{height}, for a photo of {lens.width}×{lens.height}. Save it unturned, "
                f"or check {_SECTION}.upright."
            )
        return mask
