"""The pictures of evaluation and inference."""

from typing import Any

from numpy.typing import NDArray
from PIL import Image

from data.formats.scans import Volume
from funcs.slice_pictures import captioned_sheet, centre_of, three_planes

_SIZE = 256


def label_picture(scan: Volume, overlays: dict[str, NDArray[Any]]) -> Image.Image:
    """The scan's first channel, then each map of class indices over it, all through the centre of the first map."""
    centre = centre_of(next(iter(overlays.values())))
    rows = {"scan": None, **overlays}
    return captioned_sheet([(name, three_planes(scan.array[0], scan.grid, rows[name], centre, _SIZE)) for name in rows])


def image_picture(scan: Volume, images: dict[str, NDArray[Any]]) -> Image.Image:
    """The first channel of the scan, then that of each image, on the grey scale of the first image."""
    first = next(iter(images.values()))[0]
    window = float(first.min()), float(first.max())
    rows = [(name, three_planes(image[0], scan.grid, size=_SIZE, window=window)) for name, image in images.items()]
    return captioned_sheet([("scan", three_planes(scan.array[0], scan.grid, size=_SIZE)), *rows])
