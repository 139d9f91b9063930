"""What a photo's EXIF says of its camera."""

import math

from PIL import ExifTags, Image

FULL_FRAME_DIAGONAL = math.hypot(36, 24)  # millimetres
_MILLIMETRES = {2: 25.4, 3: 10.0, 4: 1.0}  # in each FocalPlaneResolutionUnit
PLAUSIBLE = (0.2, 60)  # focal lengths over the diagonal: from a 9 mm lens to a 2,600 mm one


def exif_focal_share(image: Image.Image) -> float | None:
    """The focal length over the picture's diagonal, which resizing leaves unchanged.

    None when EXIF does not say, or describes a picture of other proportions: this one was then cropped from it.
    """
    try:
        tags, names = image.getexif().get_ifd(ExifTags.IFD.Exif), ExifTags.Base
        taken = sorted(float(tags.get(tag) or 0) for tag in (names.ExifImageWidth, names.ExifImageHeight))
        if taken[0] and abs(taken[0] / taken[1] - min(image.size) / max(image.size)) > 0.02:
            return None
        if equivalent := tags.get(names.FocalLengthIn35mmFilm):
            share = float(equivalent) / FULL_FRAME_DIAGONAL
        else:
            density = tags[names.FocalPlaneXResolution] / _MILLIMETRES[tags.get(names.FocalPlaneResolutionUnit, 2)]
            share = float(tags[names.FocalLength] * density) / math.hypot(*taken)
    except (KeyError, OSError, SyntaxError, TypeError, ValueError, ZeroDivisionError):
        return None
    return share if PLAUSIBLE[0] < share < PLAUSIBLE[1] else None
